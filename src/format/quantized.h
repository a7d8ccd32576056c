/* Quantized checkpoints keep a matrix as two or three tensors, and config.json says what they mean. */
#pragma once

#include "format/catalog.h"

/* Gives each tensor of codes its type, its true shape and its scales. The tensors must be sorted. A method
 * that is not known here stays in the settings, for whoever needs the weights to refuse. */
bool quantized_join(struct catalog *catalog, sl_error *error);
