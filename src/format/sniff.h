/* Telling from its first bytes what a file is, so that a wrong one gets the right advice. */
#pragma once

#include "format/catalog.h"

struct file_head {
    char bytes[64]; /* zeros follow the end of the file */
    size_t length;
};

bool sniff_read(const struct catalog_file *file, struct file_head *head, sl_error *error);

/* Fails unless the file starts as this format does. */
bool sniff_expect(const char *path, const struct file_head *head, enum format format, sl_error *error);

bool sniff_is(const struct file_head *head, enum format format);

/* Fails if the text is what a failed download leaves in a file's place. */
bool sniff_check_downloaded(const char *path, const char *text, size_t length, sl_error *error);
