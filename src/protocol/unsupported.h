/* Settings of other servers that would change a reply, and that Sluice lacks. Many clients send all that they
 * know, so each is refused only at a value that does something. */
#pragma once

#include "protocol/fields.h"

void unsupported_refuse(struct fields *f, const json_object *settings);
