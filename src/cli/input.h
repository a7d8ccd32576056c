/* Reading a file or standard input. A path of NULL or "-" means standard input. */
#pragma once

#include "console.h"

/* bytes[length] is a terminator. The caller frees `bytes`, even after a failure. */
struct input {
    char *bytes;
    size_t length;
};

/* For each byte of a text file, the most that reading it holds: it, and what it decodes to. */
enum { READING_COPIES = 4 };

/* The exact bytes. */
bool input_read_bytes(const char *path, struct input *out, sl_error *error);

/* Text as people save it, turned into UTF-8 with no byte order mark and with \n between lines. A NULL console
 * is spared the notices. */
bool input_read_text(const char *path, struct console *console, struct input *out, sl_error *error);

/* The same for a prompt. One that the budget has no room to tokenize is refused before it is all read. A
 * budget of 0 is unknown. */
bool input_read_prompt(const char *path, uint64_t budget, struct console *console, struct input *out,
                       sl_error *error);

/* The same for one line of standard input, with its newline. At the end, out->bytes is NULL. */
bool input_read_line(uint64_t budget, struct console *console, struct input *out, sl_error *error);

/* Refuses a PDF or other binary from its start alone, however large it is. What is no regular file passes. */
bool input_check_kind(const char *path, sl_error *error);

/* Adds two strings to the end. */
bool input_append(struct input *text, const char *first, const char *second, sl_error *error);

bool input_is_standard(const char *path);

/* What messages call it. */
const char *input_name(const char *path);

/* Whether the path is a regular file that starts as GGUF or safetensors does. */
bool input_holds_weights(const char *path);
