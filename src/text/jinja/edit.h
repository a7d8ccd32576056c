/* Python's string algorithms, which methods and filters share. A result is safe if the subject is. */
#pragma once

#include "text/jinja/str.h"

bool char_is_space(int32_t c);
bool char_is_letter(int32_t c);
bool char_is_digit(int32_t c);
bool char_is_alphanumeric(int32_t c);
bool char_is_lower(int32_t c);
bool char_is_upper(int32_t c);
bool char_is_printable(int32_t c);

enum side { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };

/* Takes the characters of a string off the ends, or white space if none is given. */
value edit_strip(struct vm *vm, value s, value characters, enum side side);

/* Splits at a separator, or at runs of white space if none is given. A negative limit is none. */
value edit_split(struct vm *vm, value s, value separator, int64_t limit, enum side from);
value edit_lines(struct vm *vm, value s, bool keep_ends);
value edit_replace(struct vm *vm, value s, value old, value new, int64_t limit);

/* Adds `fill` at a side until there are `width` characters. */
value edit_pad(struct vm *vm, value s, int64_t width, value fill, enum side side);

enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_SWAP,
    CASE_CAPITAL,
    CASE_TITLE, /* str.title: a word is a run of cased letters */
    CASE_WORDS, /* the title filter: a word follows a space, a hyphen or an opening bracket */
};
value edit_case(struct vm *vm, value s, enum letter_case wanted);

/* HTML-escapes a string that is not safe yet, which makes it so. */
value edit_escape(struct vm *vm, value s);
