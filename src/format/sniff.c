/* Identifies a file by its first bytes, so that an error can say what a wrong file is and what to do. */
#include "format/builder.h"

#include <ctype.h>
#include <string.h>
#include <unistd.h>

#define OLD_GGML "is in the old GGML format; download the model as GGUF"
#define PYTORCH "as PyTorch saves; download the model as safetensors or GGUF"

static const struct {
    const char *magic, *message;
} other_formats[] = {
    {"lmgg", OLD_GGML},
    {"fmgg", OLD_GGML},
    {"tjgg", OLD_GGML},
    {"algg", OLD_GGML},
    {"PK\x03\x04", "is a zip archive, such " PYTORCH},
    {"\x80\x02", "is a Python pickle, such " PYTORCH},
    {"\x80\x03", "is a Python pickle, such " PYTORCH},
    {"\x80\x04", "is a Python pickle, such " PYTORCH},
    {"\x80\x05", "is a Python pickle, such " PYTORCH},
};

struct file_head {
    char bytes[64]; /* padded with zeros if the file is shorter */
    size_t length;
};

static bool read_head(const struct catalog_file *file, struct file_head *head, sl_error *error)
{
    *head = (struct file_head){.length = MIN(file->size, sizeof head->bytes)};
    return file_read_at(file->fd, file->path, 0, head->bytes, head->length, error);
}

static bool is_format(const struct file_head *head, enum format format)
{
    if (format == FORMAT_GGUF)
        return memcmp(head->bytes, "GGUF", 4) == 0;
    /* Safetensors has no magic number. It starts with a u64 length below 2^32, and then a JSON object. */
    return memcmp(head->bytes + 4, "\0\0\0\0{", 5) == 0;
}

bool catalog_sniff(const char *path, enum format *format, sl_error *error)
{
    struct catalog_file file = {.path = (char *)path};
    file.fd = file_open(path, &file.size, error);
    if (file.fd < 0)
        return false;
    struct file_head head;
    bool ok = read_head(&file, &head, error);
    close(file.fd);
    if (is_format(&head, FORMAT_GGUF))
        *format = FORMAT_GGUF;
    else if (is_format(&head, FORMAT_SAFETENSORS))
        *format = FORMAT_SAFETENSORS;
    return ok;
}

static bool starts_with(const char *text, size_t length, const char *prefix)
{
    return length >= strlen(prefix) && strncasecmp(text, prefix, strlen(prefix)) == 0;
}

bool sniff_check_download(const char *path, const char *text, size_t length, sl_error *error)
{
    for (; length && isspace((unsigned char)*text); length--)
        text++;
    if (starts_with(text, length, "version https://git-lfs"))
        return FAIL(error, SL_ERROR_FORMAT,
                    "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path);
    if (starts_with(text, length, "<!doctype html") || starts_with(text, length, "<html"))
        return FAIL(error, SL_ERROR_FORMAT,
                    "%s is an HTML page, not the file itself; download it by its direct link, which on "
                    "Hugging Face has /resolve/ in place of /blob/",
                    path);
    return true;
}

bool sniff_expect(const struct catalog_file *file, enum format format, sl_error *error)
{
    const char *path = file->path;
    struct file_head head;
    if (!read_head(file, &head, error))
        return false;
    if (is_format(&head, format))
        return true;
    if (head.length == 0)
        return FAIL(error, SL_ERROR_FORMAT, "%s is empty; download it again", path);
    if (!sniff_check_download(path, head.bytes, head.length, error))
        return false;
    for (size_t i = 0; i < COUNT_OF(other_formats); i++)
        if (memcmp(head.bytes, other_formats[i].magic, strlen(other_formats[i].magic)) == 0)
            return FAIL(error, SL_ERROR_UNSUPPORTED, "%s %s", path, other_formats[i].message);
    if (format == FORMAT_SAFETENSORS)
        return FAIL(error, SL_ERROR_FORMAT, "%s is not a safetensors file; download it again", path);
    return FAIL(error, SL_ERROR_FORMAT,
                "%s is not a GGUF file; name a GGUF file or a checkpoint folder, or download it again", path);
}
