/* A tensor that no block has bound stands for arithmetic that would be left out, so the model is refused. The
 * exceptions are those that published files carry and that change no answer. */
#pragma once

#include "model/binder.h"

/* Call it once everything is bound. */
void unbound_refuse(struct binder *binder);
