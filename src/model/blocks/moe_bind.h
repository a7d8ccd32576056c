/* Finds and checks a mixture's tensors, however they are stacked, and lists each expert as a bundle. */
#pragma once

#include "model/binder.h"

void moe_bind(struct binder *binder, struct layer *layer);
