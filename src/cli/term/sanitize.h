/* Printing text that came from a file system or a model, and may hold any bytes. None of it may steer a
 * terminal, or break the JSON that it is in. */
#pragma once

#include <stdio.h>

/* As a JSON string. Bytes that are not UTF-8 become U+FFFD. */
void foreign_quote(FILE *stream, const char *text);

/* A name, padded to `width` columns. Those bytes and control characters become question marks. */
void foreign_print(FILE *stream, const char *text, size_t width);
size_t foreign_width(const char *text);

/* Makes a line safe to print, in place: control characters become spaces, and those bytes question marks. */
const char *foreign_blank(char *line);

/* A piece of a reply. A terminal gets no control characters but for newlines and tabs; others get it all. */
void foreign_write(FILE *stream, const char *text, size_t length);
