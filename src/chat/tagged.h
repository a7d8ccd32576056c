/* Arguments that stand between tags as bare text, so that only the tool's schema tells 30 from "30". */
#pragma once

#include "chat/scanner.h"

struct tags {
    const char *key_open, *key_close, *value_open, *value_close;
    const char *close; /* of the call */
    bool framed;       /* a value has a newline of the format's own on each side */
};

/* Reads all of a call's arguments, after its name. */
void scan_tagged(struct scanner *s, const struct tags *tags);
