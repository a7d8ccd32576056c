/* Text as people save it. */
#ifndef SLUICE_TEXT_H
#define SLUICE_TEXT_H

#include "sluice.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Turns a file's bytes into UTF-8 with no byte order mark and with \n between lines. It takes UTF-8, UTF-16
 * and UTF-32 with a mark, and UTF-8 and Windows-1252 without one; the observer, which may be NULL, is told of
 * a guess or of broken characters. A PDF or other binary is SL_ERROR_ARGUMENT, and is named. `name` is for
 * messages. The caller owns the result, which is terminated, *length bytes long and at most 3 * `size`. */
char *sl_text_decode(const void *bytes, size_t size, const char *name, size_t *length,
                     const sl_observer *observer, sl_error *error);

#ifdef __cplusplus
}
#endif

#endif
