/* Byte slices, UTF-8, and character classes that agree with the `tokenizers` package.
 *
 * That package follows Unicode 16 in regexes, 9 in normal forms and 8 for punctuation, while PCRE2 and
 * utf8proc follow the version that they were built with. Tables of the differences give the same result with
 * any library from Unicode 14 to 16. */
#pragma once

#include "base/array.h"

#include <string.h>

/* Borrowed bytes, not terminated. */
struct slice {
    const char *bytes;
    size_t length;
};

#define SLICE(literal) ((struct slice){literal, sizeof(literal) - 1})

/* What SentencePiece writes for a space: U+2581. */
#define METASPACE "\xe2\x96\x81"

static inline struct slice slice_of(const char *text)
{
    return (struct slice){text, strlen(text)};
}

static inline bool slice_starts_with(struct slice text, struct slice prefix)
{
    return text.length >= prefix.length &&
           (!prefix.length || memcmp(text.bytes, prefix.bytes, prefix.length) == 0);
}

static inline bool slice_equals(struct slice a, struct slice b)
{
    return a.length == b.length && slice_starts_with(a, b);
}

static inline struct slice slice_of_string(const struct string *string)
{
    return (struct slice){string->items, string->count};
}

static inline struct slice slice_between(struct slice text, size_t start, size_t end)
{
    return (struct slice){text.bytes + start, end - start};
}

/* A byte that is not valid UTF-8 counts as one character, with this code. */
enum { NOT_UTF8 = -1 };

struct utf8_char {
    int32_t code;
    uint32_t length;
};

struct utf8_char unicode_decode(struct slice text);

/* `at` is less than the text's length. */
static inline struct utf8_char unicode_at(struct slice text, size_t at)
{
    unsigned char first = text.bytes[at];
    return first < 0x80 ? (struct utf8_char){first, 1} : unicode_decode(slice_between(text, at, text.length));
}

/* The character that ends at `at`, which is not zero. */
struct utf8_char unicode_before(struct slice text, size_t at);

/* Where the white space that starts at `at` ends, and where the white space that ends at `at` starts. */
size_t unicode_skip_spaces(struct slice text, size_t at);
size_t unicode_skip_spaces_back(struct slice text, size_t at);

/* For a character that the libraries classify differently, returns one of the same category and UTF-8 length
 * on which they agree. Returns any other character unchanged. */
int32_t unicode_stand_in(int32_t code);

bool unicode_is_space(int32_t code);
bool unicode_is_number(int32_t code);
bool unicode_is_punctuation(int32_t code);
bool unicode_is_word(int32_t code);

/* Whether every normal form must leave the character unchanged, and reorder nothing across it. */
bool unicode_is_inert(int32_t code);

/* GPT-2's byte-level alphabet gives every byte a printable character. Printable Latin-1 stands for itself,
 * and the other 68 bytes take the codes from 256 on, in order. */
enum { BYTE_LEVEL_CODES = 256 + 68 };

static inline int32_t byte_level_code(uint8_t byte)
{
    if (byte <= ' ')
        return 256 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 256 + 33 + (byte - 0x7f);
    return byte == 0xad ? BYTE_LEVEL_CODES - 1 : byte;
}

/* The inverse of byte_level_code. Returns -1 for a character that is not in the alphabet. */
static inline int byte_level_byte(int32_t code)
{
    if (code < 0 || code >= BYTE_LEVEL_CODES)
        return -1;
    if (code < 256)
        return byte_level_code(code) == code ? code : -1;
    if (code < 256 + 33)
        return code - 256;
    return code == BYTE_LEVEL_CODES - 1 ? 0xad : 0x7f + (code - 256 - 33);
}
