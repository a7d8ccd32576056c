/* What the server needs for a preview besides the public calls. It includes nothing of the engine. */
#pragma once

#include "sluice_discovery.h"

/* What a prefix cache sets aside of a budget. */
uint64_t preview_prefix_cache_bytes(void);

/* Whether speeds are too old to stand for the machine. */
bool preview_speeds_expired(const sl_speeds *speeds);
