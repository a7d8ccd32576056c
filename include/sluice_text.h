/* Decoding text files. */
#ifndef SLUICE_TEXT_H
#define SLUICE_TEXT_H

#include "sluice.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Turns a file's bytes into UTF-8 with no byte order mark and with \n between lines. They are in the encoding
 * that their byte order mark says, or else in `encoding`, which is one of iconv's names, or NULL for UTF-8.
 * Other bytes, and a zero byte, are SL_ERROR_ARGUMENT. `name` is for messages. The caller owns the result,
 * which is terminated, *length bytes long and at most 3 * `size`. */
char *sl_text_decode_as(const void *bytes, size_t size, const char *encoding, const char *name,
                        size_t *length, sl_error *error);

/* sl_text_decode_as with a NULL encoding. The observer is not used, and may be NULL. */
char *sl_text_decode(const void *bytes, size_t size, const char *name, size_t *length,
                     const sl_observer *observer, sl_error *error);

#ifdef __cplusplus
}
#endif

#endif
