/* Reading a file or standard input. A path of NULL or "-" means standard input. */
#pragma once

#include "cli/args/command.h"
#include "cli/term/console.h"

/* bytes[length] is a terminator. The caller frees `bytes`, even after a failure. */
struct input {
    char *bytes;
    size_t length;
};

/* For each byte of a text file, the most that reading it holds: it, and what it decodes to. */
enum { READING_COPIES = 4 };

/* The exact bytes. */
bool input_read_bytes(const char *path, struct input *out, sl_error *error);

/* Text, turned into UTF-8 as sl_text_decode_as does. The encoding may be NULL. */
bool input_read_text(const char *path, const char *encoding, struct input *out, sl_error *error);

/* The same for a prompt, by the command line's --encoding. One that its --budget has no room to tokenize is
 * refused before it is all read. */
bool input_read_prompt(const char *path, const struct arguments *arguments, struct input *out,
                       sl_error *error);

/* The same for one line of standard input, with its newline. At the end, out->bytes is NULL. */
bool input_read_line(const struct arguments *arguments, struct input *out, sl_error *error);

/* Decodes exact bytes, and puts the text in their place. */
bool input_decode(const char *path, const char *encoding, struct input *text, sl_error *error);

/* Adds two strings to the end. */
bool input_append(struct input *text, const char *first, const char *second, sl_error *error);

#define TEXT_PLACE "{text}"

/* What leaves a blank line between a text and the next. */
const char *input_gap_after(const char *text);

/* Puts a prompt around the text, which takes the place of its first TEXT_PLACE or else follows after a blank
 * line. The prompt may be NULL. */
bool input_compose(const char *prompt, struct input *text, sl_error *error);

bool input_is_standard(const char *path);

/* Whether standard input has bytes that nobody has read, or is a pipe that may yet get some. */
bool input_is_waiting(void);

/* What messages call it. */
const char *input_name(const char *path);

/* Whether the path is a regular file that starts as GGUF or safetensors does. */
bool input_holds_weights(const char *path);
