#include "text/jinja/str.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

enum { STRAY_BYTE = 0xdc00 };

static uint8_t *marks_of(struct heap_block *block)
{
    return (uint8_t *)block->data + block->capacity;
}

bool str_is_literal(value s, size_t at)
{
    at += s.start;
    return marks_of(s.block)[at / 8] >> at % 8 & 1;
}

/* The marks of the eight bytes from an offset on. */
static unsigned read_marks(value s, size_t at)
{
    at += s.start;
    const uint8_t *marks = marks_of(s.block) + at / 8;
    return (marks[0] | marks[1] << 8) >> at % 8;
}

/* Sets the marks, which are still zero, of up to eight bytes at `at` past the block's used part. */
static void write_marks(struct heap_block *block, size_t at, unsigned bits, size_t count)
{
    at += block->used;
    bits = (bits & ((1u << MIN(count, 8)) - 1)) << at % 8;
    uint8_t *marks = marks_of(block) + at / 8;
    marks[0] |= (uint8_t)bits;
    marks[1] |= (uint8_t)(bits >> 8);
    block->any_literal |= bits != 0;
}

static void write_bytes(value *out, const char *bytes, size_t length)
{
    memcpy(out->block->data + out->block->used, bytes, length);
    out->block->used += (uint32_t)length;
    out->count += (uint32_t)length;
}

static void copy_piece(value *out, value piece)
{
    if (!piece.count)
        return;
    for (size_t at = 0; piece.block->any_literal && at < piece.count; at += 8)
        write_marks(out->block, at, read_marks(piece, at), piece.count - at);
    out->block->any_non_ascii |= piece.block->any_non_ascii;
    write_bytes(out, str_bytes(piece), piece.count);
}

static void reserve(struct vm *vm, value *out, uint64_t extra)
{
    value old = *out;
    if (!vm_make_room(vm, out, extra))
        copy_piece(out, old);
    vm_spend(vm, 1 + extra / BYTES_PER_STEP);
}

void str_append(struct vm *vm, value *out, value piece)
{
    if (!out->count) {
        *out = str_with_safety(piece, out->safe);
    } else if (piece.count) {
        reserve(vm, out, piece.count);
        copy_piece(out, piece);
    }
}

void str_repeat(struct vm *vm, value *out, value piece, int64_t times)
{
    if (times <= 0 || !piece.count)
        return;
    reserve(vm, out, (uint64_t)MIN(times, UINT32_MAX) * piece.count);
    vm_spend(vm, (uint64_t)times);
    while (times--)
        copy_piece(out, piece);
}

void str_write(struct vm *vm, value *out, const char *bytes, size_t length, bool literal)
{
    reserve(vm, out, length);
    for (size_t at = 0; literal && at < length; at += 8)
        write_marks(out->block, at, 0xff, length - at);
    for (size_t at = 0; at < length && !out->block->any_non_ascii; at++)
        out->block->any_non_ascii = (uint8_t)bytes[at] >= 0x80;
    write_bytes(out, bytes, length);
}

void str_put(struct vm *vm, value *out, const char *text)
{
    str_write(vm, out, text, strlen(text), false);
}

value str_new(struct vm *vm, const char *text)
{
    value s = EMPTY_STRING;
    str_put(vm, &s, text);
    return s;
}

void str_put_char(struct vm *vm, value *out, int32_t c, bool literal)
{
    uint8_t bytes[4] = {(uint8_t)c};
    bool stray = c >= STRAY_BYTE && c <= STRAY_BYTE + 0xff;
    str_write(vm, out, (const char *)bytes, stray ? 1 : (size_t)utf8proc_encode_char(c, bytes), literal);
}

void str_printf(struct vm *vm, value *out, bool literal, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (length < 0 || (size_t)length >= sizeof text)
        vm_fail(vm, "a formatted number is too long");
    vm_spend(vm, 8 + (uint64_t)length);
    str_write(vm, out, text, (size_t)length, literal);
}

bool str_has_at(value s, size_t at, const char *text)
{
    for (; *text; text++, at++)
        if (str_at(s, at) != *text)
            return false;
    return true;
}

bool str_is(value s, const char *text)
{
    return str_has_at(s, 0, text) && s.count == strlen(text);
}

bool str_at_any(value s, size_t at, const char *set)
{
    return str_at(s, at) && strchr(set, str_at(s, at));
}

int32_t str_next(value s, size_t *at)
{
    const uint8_t *bytes = (const uint8_t *)str_bytes(s) + *at;
    int32_t c = *bytes;
    ptrdiff_t length = c < 0x80 ? 1 : utf8proc_iterate(bytes, (ptrdiff_t)(s.count - *at), &c);
    *at += length > 0 ? (size_t)length : 1;
    return length > 0 ? c : STRAY_BYTE + *bytes;
}

static int32_t str_previous(value s, size_t *at)
{
    size_t end = *at;
    for (size_t length = 1; length <= 4 && length <= end; length++) {
        size_t after = end - length;
        int32_t c = str_next(s, &after);
        if (after == end && (length > 1 || c < 0x80)) {
            *at -= length;
            return c;
        }
    }
    *at -= 1;
    return STRAY_BYTE + (uint8_t)str_at(s, *at);
}

static bool is_known_ascii(value s)
{
    return !s.block || !s.block->any_non_ascii;
}

size_t str_length(struct vm *vm, value s)
{
    if (is_known_ascii(s))
        return s.count;
    vm_spend(vm, s.count / 4);
    size_t length = 0;
    for (size_t at = 0; at < s.count; length++)
        str_next(s, &at);
    return length;
}

size_t str_offset(struct vm *vm, value s, size_t index)
{
    if (is_known_ascii(s) || index >= s.count)
        return MIN(index, s.count);
    size_t at = 0;
    for (; at < s.count && index; index--)
        str_next(s, &at);
    vm_spend(vm, at / 4);
    return at;
}

size_t str_find(struct vm *vm, value s, value part, size_t from)
{
    const char *bytes = str_bytes(s);
    const char *found = memmem(bytes + from, s.count - from, str_bytes(part), part.count);
    size_t at = found ? (size_t)(found - bytes) : s.count;
    /* memmem's set-up for a long needle costs far more than comparing it does. */
    vm_spend(vm, 1 + (at - from) / BYTES_PER_STEP + part.count / 2);
    return found ? at : NOT_FOUND;
}

size_t str_find_last(struct vm *vm, value s, value part)
{
    for (size_t end = s.count + 1; end-- > part.count;)
        if (value_equal(vm, cut(s, end - part.count, end), part))
            return end - part.count;
    return NOT_FOUND;
}

/* ---- Python's algorithms ---- */

static bool in_categories(int32_t c, utf8proc_category_t first, utf8proc_category_t last)
{
    utf8proc_category_t category = utf8proc_category(c);
    return category >= first && category <= last;
}

bool char_is(int32_t c, enum char_class wanted)
{
    switch (wanted) {
    case CHAR_SPACE:
        if (c < 0x80)
            return (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= ' ');
        return c == 0x85 || in_categories(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
    case CHAR_LETTER: return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
    case CHAR_DIGIT: return utf8proc_category(c) == UTF8PROC_CATEGORY_ND;
    case CHAR_NUMERIC: return in_categories(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
    case CHAR_ALPHANUMERIC: return char_is(c, CHAR_LETTER) || char_is(c, CHAR_NUMERIC);
    case CHAR_LOWER: return utf8proc_category(c) == UTF8PROC_CATEGORY_LL;
    case CHAR_UPPER: return utf8proc_category(c) == UTF8PROC_CATEGORY_LU;
    case CHAR_CASED: return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
    case CHAR_ASCII: return c < 0x80;
    default: return c == ' ' || in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
    }
}

int char_radix(char letter)
{
    switch (letter | 0x20) {
    case 'b': return 2;
    case 'o': return 8;
    case 'x': return 16;
    default: return 10;
    }
}

value str_as_key(struct vm *vm, value s)
{
    int64_t index = 0;
    size_t at = 0;
    for (; str_at_any(s, at, "0123456789"); at++)
        index = MIN(index, INT64_MAX / 10 - 1) * 10 + (str_at(s, at) - '0');
    vm_spend(vm, at);
    return at && at == s.count ? integer_value(index) : s;
}

/* The length of the run, at one end of `s`, of characters that are `inside` the set or outside it. Without a
 * set, the set is white space. */
static size_t run_length(struct vm *vm, value s, value set, bool inside, enum str_side side)
{
    size_t length = 0;
    while (length < s.count) {
        size_t before = side == SIDE_LEFT ? length : s.count - length, after = before;
        int32_t c = side == SIDE_LEFT ? str_next(s, &after) : str_previous(s, &before);
        vm_spend(vm, 1);
        if (inside !=
            (is_given(set) ? value_contains(vm, set, cut(s, before, after)) : char_is(c, CHAR_SPACE)))
            break;
        length += after - before;
    }
    return length;
}

/* Takes `length` bytes off one end of *s and returns them. */
static value take(value *s, size_t length, enum str_side side)
{
    size_t border = side == SIDE_LEFT ? length : s->count - length;
    value left = cut(*s, 0, border), right = cut(*s, border, s->count);
    *s = side == SIDE_LEFT ? right : left;
    return side == SIDE_LEFT ? left : right;
}

value str_strip(struct vm *vm, value s, value characters, enum str_side side)
{
    if (is_given(characters))
        need_string(vm, characters);
    if (side & SIDE_LEFT)
        take(&s, run_length(vm, s, characters, true, SIDE_LEFT), SIDE_LEFT);
    if (side & SIDE_RIGHT)
        take(&s, run_length(vm, s, characters, true, SIDE_RIGHT), SIDE_RIGHT);
    return s;
}

static value split_words(struct vm *vm, value s, uint64_t limit, enum str_side from)
{
    value parts = EMPTY_LIST;
    for (s = str_strip(vm, s, NONE, from); s.count; s = str_strip(vm, s, NONE, from)) {
        size_t length = parts.count < limit ? run_length(vm, s, NONE, false, from) : s.count;
        list_push(vm, &parts, take(&s, length, from));
    }
    return parts;
}

static value split_at(struct vm *vm, value s, value separator, uint64_t limit, enum str_side from)
{
    if (!separator.count)
        vm_fail(vm, "the separator is empty");
    value parts = EMPTY_LIST;
    while (parts.count < limit) {
        size_t at = from == SIDE_LEFT ? str_find(vm, s, separator, 0) : str_find_last(vm, s, separator);
        if (at == NOT_FOUND)
            break;
        list_push(vm, &parts, take(&s, from == SIDE_LEFT ? at : s.count - at - separator.count, from));
        take(&s, separator.count, from);
    }
    list_push(vm, &parts, s);
    return parts;
}

value str_split(struct vm *vm, value s, value separator, int64_t limit, enum str_side from)
{
    value parts = is_given(separator) ? split_at(vm, s, need_string(vm, separator), (uint64_t)limit, from)
                                      : split_words(vm, s, (uint64_t)limit, from);
    for (size_t i = 0; from == SIDE_RIGHT && i < parts.count / 2; i++) {
        value *items = items_of(parts), first = items[i];
        items[i] = items[parts.count - 1 - i];
        items[parts.count - 1 - i] = first;
    }
    return parts;
}

static bool ends_line(int32_t c)
{
    return (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

value str_split_lines(struct vm *vm, value s, bool keep_ends)
{
    vm_spend(vm, s.count / 4);
    value lines = EMPTY_LIST;
    size_t start = 0;
    for (size_t at = 0; at < s.count;) {
        size_t end = at;
        int32_t c = str_next(s, &at);
        if (!ends_line(c))
            continue;
        if (c == '\r' && str_at(s, at) == '\n')
            at++;
        list_push(vm, &lines, cut(s, start, keep_ends ? at : end));
        start = at;
    }
    if (start < s.count)
        list_push(vm, &lines, cut(s, start, s.count));
    return lines;
}

value str_replace(struct vm *vm, value s, value old, value new, int64_t limit)
{
    value out = str_with_safety(EMPTY_STRING, s.safe);
    size_t copied = 0, at = 0;
    for (uint64_t done = 0; done < (uint64_t)limit; done++) {
        at = str_find(vm, s, old, at);
        if (at == NOT_FOUND)
            break;
        str_append(vm, &out, cut(s, copied, at));
        str_append(vm, &out, new);
        at += old.count;
        copied = at;
        if (at == s.count)
            break;
        if (!old.count)
            str_next(s, &at);
    }
    str_append(vm, &out, cut(s, copied, s.count));
    return out;
}

value str_pad(struct vm *vm, value s, int64_t width, value fill, enum str_side side)
{
    int64_t missing = MAX(width, 0) - (int64_t)str_length(vm, s);
    if (missing <= 0)
        return s;
    int64_t left = side == SIDE_LEFT ? missing : 0;
    if (side == SIDE_BOTH) /* Python puts an odd character on the left only if the width is odd. */
        left = missing / 2 + (missing & width & 1);
    value out = str_with_safety(EMPTY_STRING, s.safe);
    str_repeat(vm, &out, fill, left);
    str_append(vm, &out, s);
    str_repeat(vm, &out, fill, missing - left);
    return out;
}

static void put_lower(struct vm *vm, value *out, int32_t c, bool ends_word, bool literal)
{
    enum { DOTTED_I = 0x130, DOT_ABOVE = 0x307, SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };
    str_put_char(vm, out, c == SIGMA && ends_word ? FINAL_SIGMA : utf8proc_tolower(c), literal);
    if (c == DOTTED_I)
        str_put_char(vm, out, DOT_ABOVE, literal);
}

/* utf8proc has no upper case that is several letters, as for ß. Those letters case-fold to several too, so
 * fold first. */
static void put_upper(struct vm *vm, value *out, int32_t c, bool title, bool literal)
{
    int32_t folded[4];
    ptrdiff_t count = 0;
    if (char_is(c, CHAR_LOWER))
        count = utf8proc_decompose_char(c, folded, COUNT_OF(folded), UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || count > (ptrdiff_t)COUNT_OF(folded)) {
        folded[0] = c;
        count = 1;
    }
    str_put_char(vm, out, title ? utf8proc_totitle(folded[0]) : utf8proc_toupper(folded[0]), literal);
    for (ptrdiff_t i = 1; i < count; i++)
        str_put_char(vm, out, title ? folded[i] : utf8proc_toupper(folded[i]), literal);
}

static bool wants_upper(enum letter_case wanted, int32_t before, int32_t c, bool first)
{
    switch (wanted) {
    case CASE_LOWER: return false;
    case CASE_UPPER: return true;
    case CASE_SWAP: return char_is(c, CHAR_LOWER);
    case CASE_CAPITAL: return first;
    case CASE_TITLE: return !char_is(before, CHAR_CASED);
    default: return char_is(before, CHAR_SPACE) || (before && before < 0x80 && strchr("-({[<", before));
    }
}

value str_change_case(struct vm *vm, value s, enum letter_case wanted)
{
    value out = str_with_safety(EMPTY_STRING, s.safe);
    int32_t before = ' ';
    for (size_t at = 0; at < s.count;) {
        bool first = at == 0, literal = str_is_literal(s, at);
        int32_t c = str_next(s, &at);
        size_t ahead = at;
        vm_spend(vm, 2);
        if (wants_upper(wanted, before, c, first))
            put_upper(vm, &out, c, wanted == CASE_CAPITAL || wanted == CASE_TITLE, literal);
        else
            put_lower(vm, &out, c,
                      char_is(before, CHAR_CASED) &&
                          (at == s.count || !char_is(str_next(s, &ahead), CHAR_CASED)),
                      literal);
        before = c;
    }
    return out;
}

value str_escape_html(struct vm *vm, value s)
{
    static const char *const entities[256] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['\''] = "&#39;", ['"'] = "&#34;"};
    if (s.safe)
        return s;
    value out = str_with_safety(EMPTY_STRING, true);
    for (size_t at = 0; at < s.count; at++) {
        const char *entity = entities[(uint8_t)str_at(s, at)];
        if (entity)
            str_write(vm, &out, entity, strlen(entity), str_is_literal(s, at));
        else
            str_append(vm, &out, cut(s, at, at + 1));
    }
    return out;
}
