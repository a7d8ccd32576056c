/* Identifies a file by its first bytes, so that an error can say what a wrong file is and what to do. */
#pragma once

#include "format/catalog.h"

struct file_head {
    char bytes[64]; /* padded with zeros if the file is shorter */
    size_t length;
};

bool sniff_read(const struct catalog_file *file, struct file_head *head, sl_error *error);

/* Fails, naming what the file is instead, unless it is of this format. */
bool sniff_expect(const char *path, const struct file_head *head, enum format format, sl_error *error);

bool sniff_is(const struct file_head *head, enum format format);

/* Fails if the text is a Git LFS pointer or an HTML page, which are what a failed download leaves. */
bool sniff_check_download(const char *path, const char *text, size_t length, sl_error *error);
