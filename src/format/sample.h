/* Telling models apart by what their weights hold, without reading them all. */
#pragma once

#include "format/catalog.h"

/* Hashes the name, type and size of every tensor, and some bytes of about 128 of them. Batches store the
 * value, so the same files must always give the same one. */
bool catalog_sample(const struct catalog *catalog, uint64_t *hash, sl_error *error);
