/* Strings, and the algorithms of Python's str that methods and filters share. A string is UTF-8 with a mark
 * on each byte that says whether it is literal. Slicing and appending preserve the marks, and everything else
 * is built from those two. An offset counts bytes, and an index counts characters. */
#pragma once

#include "text/jinja/value.h"

#define NOT_FOUND SIZE_MAX

/* The "%.*s" arguments that quote a string in a message. */
#define STR_SHOWN(s) (int)MIN((s).count, 200), str_bytes(s)

/* Not terminated. */
static inline const char *str_bytes(value s)
{
    return s.block ? s.block->data + s.start : "";
}

/* The byte at an offset, or 0 at and beyond the end. */
static inline char str_at(value s, size_t at)
{
    return at < s.count ? str_bytes(s)[at] : '\0';
}

static inline value str_with_safety(value s, bool safe)
{
    s.safe = safe;
    return s;
}

bool str_is_literal(value s, size_t at);
bool str_is(value s, const char *text);
bool str_has_at(value s, size_t at, const char *text);

/* Whether the byte at an offset is one of `set`. */
bool str_at_any(value s, size_t at, const char *set);

value str_new(struct vm *vm, const char *text);

/* These append to *out, and do not change out->safe. */
void str_append(struct vm *vm, value *out, value piece);
void str_repeat(struct vm *vm, value *out, value piece, int64_t times);
void str_write(struct vm *vm, value *out, const char *bytes, size_t length, bool literal);
void str_put(struct vm *vm, value *out, const char *text);
void str_put_char(struct vm *vm, value *out, int32_t c, bool literal);

/* For short results only: escapes and numbers. */
__attribute__((format(printf, 4, 5))) void str_printf(struct vm *vm, value *out, bool literal,
                                                      const char *format, ...);

/* These read the character after or before *at, and move *at past it. As with Python's surrogateescape, a
 * byte that is not UTF-8 reads as U+DC00 plus its value, and str_put_char writes that back as the byte. */
int32_t str_next(value s, size_t *at);

size_t str_length(struct vm *vm, value s);

/* The offset of the character at an index, or the string's end if it is shorter. */
size_t str_offset(struct vm *vm, value s, size_t index);

/* The offset of the first occurrence at or after `from`, or of the last. NOT_FOUND if there is none. */
size_t str_find(struct vm *vm, value s, value part, size_t from);
size_t str_find_last(struct vm *vm, value s, value part);

/* An integer if the string is all digits, as in the path "items.0"; otherwise the string. */
value str_as_key(struct vm *vm, value s);

/* The base that a letter stands for in 0b, 0o and 0x. 10 for any other character. */
int char_radix(char letter);

enum char_class {
    CHAR_SPACE,
    CHAR_LETTER,
    CHAR_DIGIT,
    CHAR_NUMERIC,
    CHAR_ALPHANUMERIC,
    CHAR_LOWER,
    CHAR_UPPER,
    CHAR_CASED,
    CHAR_ASCII,
    CHAR_PRINTABLE,
};
bool char_is(int32_t c, enum char_class wanted);

enum str_side { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };

/* Strips any of `characters`, or white space if that is not given. Here and below, the result is Markup if
 * `s` is. */
value str_strip(struct vm *vm, value s, value characters, enum str_side side);

/* Splits at a separator, or at runs of white space if none is given. A negative limit means no limit. */
value str_split(struct vm *vm, value s, value separator, int64_t limit, enum str_side from);
value str_split_lines(struct vm *vm, value s, bool keep_ends);
value str_replace(struct vm *vm, value s, value old, value new, int64_t limit);

/* Pads with `fill` to `width` characters. */
value str_pad(struct vm *vm, value s, int64_t width, value fill, enum str_side side);

enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_SWAP,
    CASE_CAPITAL,
    CASE_TITLE, /* str.title: a word is a run of cased letters */
    CASE_WORDS, /* the title filter: a word follows a space, a hyphen or an opening bracket */
};
value str_change_case(struct vm *vm, value s, enum letter_case wanted);

/* HTML-escapes a string and makes it Markup, unless it is Markup already. */
value str_escape_html(struct vm *vm, value s);
