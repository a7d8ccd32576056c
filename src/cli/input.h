/* Reading a file or standard input whole. A path of NULL or "-" means standard input. */
#pragma once

#include "console.h"

/* bytes[length] is a terminator. The caller frees `bytes`, even after a failure. */
struct input {
    char *bytes;
    size_t length;
};

/* The exact bytes. */
bool input_read_bytes(const char *path, struct input *out, sl_error *error);

/* Text as people save it, turned into UTF-8 with no byte order mark and with \n between lines. */
bool input_read_text(const char *path, struct console *console, struct input *out, sl_error *error);

bool input_is_standard(const char *path);

/* What messages call it. */
const char *input_name(const char *path);

/* Whether the path is a regular file that starts as GGUF or safetensors does. */
bool input_holds_weights(const char *path);
