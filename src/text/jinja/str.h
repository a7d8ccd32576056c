/* Strings: UTF-8 in which every byte remembers whether it is literal. Cutting and appending carry the marks
 * along, and everything else is built from those two. Offsets count bytes, indexes count characters. */
#pragma once

#include "text/jinja/value.h"

#define NOT_FOUND SIZE_MAX

/* The arguments of a "%.*s" in a message. */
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

/* These append to *out, and leave its safety alone. */
void str_append(struct vm *vm, value *out, value piece);
void str_repeat(struct vm *vm, value *out, value piece, int64_t times);
void str_write(struct vm *vm, value *out, const char *bytes, size_t length, bool literal);
void str_put(struct vm *vm, value *out, const char *text);
void str_put_char(struct vm *vm, value *out, int32_t c, bool literal);

/* For short results only: escapes and numbers. */
__attribute__((format(printf, 4, 5))) void str_printf(struct vm *vm, value *out, bool literal,
                                                      const char *format, ...);

/* Read the character after or before *at, and move over it. A byte that is not UTF-8 reads as U+DC00 plus
 * its value, and str_put_char writes that back as the byte. */
int32_t str_next(value s, size_t *at);
int32_t str_previous(value s, size_t *at);

size_t str_length(struct vm *vm, value s);

/* The offset of a character, or of the end if there are too few. */
size_t str_offset(struct vm *vm, value s, size_t index);

/* The first offset from `from` on at which `part` stands, and the last of all. */
size_t str_find(struct vm *vm, value s, value part, size_t from);
size_t str_find_last(struct vm *vm, value s, value part);
