/* Telling the caller how things go. The observer, and any of its members, may be NULL. */
#pragma once

#include "sluice.h"

/* Fails with SL_ERROR_CANCELLED when the caller asks to stop. */
bool observer_progress(const sl_observer *observer, sl_progress progress, sl_error *error);

__attribute__((format(printf, 2, 3))) void observer_notice(const sl_observer *observer, const char *format,
                                                           ...);
