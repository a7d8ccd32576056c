/* Characters as the tokenizers package sees them. Its parts follow different Unicode versions (16 for
 * patterns, 9 for normal forms, 8 for punctuation), and so do the system's libraries. Small tables of the
 * differences make the result the same with any library from Unicode 14 to 16. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes that belong to someone else. */
struct slice {
    const char *bytes;
    size_t length;
};

#define SLICE(literal) ((struct slice){literal, sizeof(literal) - 1})

/* What SentencePiece writes for a space: U+2581. */
#define SPACE_MARK "\xe2\x96\x81"

struct slice slice_of(const char *text);
bool slice_equals(struct slice a, struct slice b);
bool slice_starts_with(struct slice text, struct slice prefix);

static inline struct slice slice_between(struct slice text, size_t start, size_t end)
{
    return (struct slice){text.bytes + start, end - start};
}

/* A byte that is not UTF-8 counts as a character of its own, with this code. */
enum { NOT_UTF8 = -1 };

struct character {
    int32_t code;
    uint32_t length;
};

struct character unicode_decode(struct slice text);

/* `at` is less than the text's length. */
static inline struct character unicode_at(struct slice text, size_t at)
{
    unsigned char first = text.bytes[at];
    return first < 0x80 ? (struct character){first, 1} : unicode_decode(slice_between(text, at, text.length));
}

/* The character that ends at `at`, which is not zero. */
struct character unicode_before(struct slice text, size_t at);

/* Where the white space that starts at `at` ends, and where the white space that ends at `at` starts. */
size_t unicode_skip_spaces(struct slice text, size_t at);
size_t unicode_skip_spaces_back(struct slice text, size_t at);

/* For a character that libraries disagree on, a nearby one of the same category and length that they agree
 * on. Any other character stands for itself. */
int32_t unicode_stand_in(int32_t code);

bool unicode_is_space(int32_t code);
bool unicode_is_number(int32_t code);
bool unicode_is_punctuation(int32_t code);
bool unicode_is_word(int32_t code);

/* Whether normal forms leave the character alone, and move nothing across it. */
bool unicode_is_inert(int32_t code);
