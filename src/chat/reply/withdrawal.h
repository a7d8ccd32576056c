/* Ends a call that broke off after the start of its arguments was streamed. A stream cannot take a call back,
 * and a tool must not run on half a value, so the object is completed, and every argument given again as
 * null. JSON readers keep the last of two members with one name. */
#pragma once

#include "base/array.h"

/* `arguments` has the start of an object as a scanner writes it, short of the last brace. */
bool withdraw_arguments(struct string *arguments, sl_error *error);
