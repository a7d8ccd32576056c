#include "text/jinja/str.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

enum { STRAY_BYTE = 0xdc00 };

static uint8_t *marks_of(struct block *block)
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

/* Sets the marks of up to eight bytes, `at` bytes past the used part, where all are still clear. */
static void write_marks(struct block *block, size_t at, unsigned bits, size_t count)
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
    out->block->any_wide |= piece.block->any_wide;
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
    for (size_t at = 0; at < length && !out->block->any_wide; at++)
        out->block->any_wide = (uint8_t)bytes[at] >= 0x80;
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

int32_t str_previous(value s, size_t *at)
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
    return STRAY_BYTE + (uint8_t)str_at(s, --*at);
}

static bool is_narrow(value s)
{
    return !s.block || !s.block->any_wide;
}

size_t str_length(struct vm *vm, value s)
{
    if (is_narrow(s))
        return s.count;
    vm_spend(vm, s.count / 4);
    size_t length = 0;
    for (size_t at = 0; at < s.count; length++)
        str_next(s, &at);
    return length;
}

size_t str_offset(struct vm *vm, value s, size_t index)
{
    if (is_narrow(s) || index >= s.count)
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
    /* Preparing to search for a long part takes far longer than to compare it. */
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
