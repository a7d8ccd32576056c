/* Reading a file or standard input. A path of NULL or "-" means standard input.
 *
 * Each input_read_* call overwrites `out` with a terminated string. The caller frees out->items, even after a
 * failure. */
#pragma once

#include "cli/args/command.h"

#define WHITESPACE " \t\n"
#define TEXT_PLACEHOLDER "{text}"

/* Reading a text file holds up to this many times its size, for the raw bytes and the decoded text. */
enum { READING_COPIES = 4 };

/* A budget that is not zero limits the length, as for input_read_prompt. */
bool input_read_bytes(const char *path, uint64_t budget, struct string *out, sl_error *error);

/* Reads text, and decodes it to UTF-8 as sl_text_decode_as does. The encoding may be NULL. */
bool input_read_text(const char *path, const char *encoding, struct string *out, sl_error *error);

/* Reads text in the command line's --encoding. It stops and fails as soon as the text is longer than --budget
 * has room to tokenize. */
bool input_read_prompt(const char *path, const struct arguments *arguments, struct string *out,
                       sl_error *error);

/* Like input_read_prompt, for one line of standard input with its newline. At the end, out->items is NULL. */
bool input_read_line(const struct arguments *arguments, struct string *out, sl_error *error);

/* Replaces raw bytes with the decoded text. */
bool input_decode(const char *path, const char *encoding, struct string *text, sl_error *error);

/* The newlines to put after `text`, so that a blank line separates it from what follows. */
const char *input_separator(const char *text);

/* Wraps a prompt around the text, which replaces the prompt's first TEXT_PLACEHOLDER or else follows after a
 * blank line. The prompt may be NULL. */
bool input_compose(const char *prompt, struct string *text, sl_error *error);

bool input_is_stdin(const char *path);

/* Whether standard input has unread bytes, or is a pipe that may yet get some. */
bool input_stdin_pending(void);

/* The input's name in messages. */
const char *input_name(const char *path);

/* Whether the path is a regular file that starts as GGUF or safetensors does. */
bool input_holds_weights(const char *path);
