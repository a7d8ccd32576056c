/* Text as people save it. */
#include "sluice_text.h"

#include "api/sized.h"
#include "base/arith.h"
#include "base/array.h"
#include "base/observer.h"

#include <iconv.h>
#include <stdlib.h>
#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* A literal that may hold zero bytes. */
#define MARK(literal) literal, sizeof(literal) - 1

struct source {
    const char *bytes;
    size_t size;
    const char *name;
};

struct encoding {
    const char *name; /* iconv's */
    const char *mark;
    size_t mark_length, unit;
};

/* UTF-32LE comes before UTF-16LE, whose mark is the start of its own. */
static const struct encoding marked[] = {
    {"UTF-8", MARK("\xef\xbb\xbf"), 1},    {"UTF-32LE", MARK("\xff\xfe\0\0"), 4},
    {"UTF-32BE", MARK("\0\0\xfe\xff"), 4}, {"UTF-16LE", MARK("\xff\xfe"), 2},
    {"UTF-16BE", MARK("\xfe\xff"), 2},
};
static const struct encoding utf8 = {"UTF-8", MARK(""), 1}, windows_1252 = {"Windows-1252", MARK(""), 1};

#define SAVE_AS_TEXT "save it as plain text"
#define RECOGNIZE_TEXT "get its text with an OCR program"

/* What people take for text. The first two may consist of nothing but characters. */
static const struct kind {
    const char *mark;
    size_t mark_length;
    const char *name, *remedy;
} kinds[] = {
    {MARK("%PDF-"), "a PDF", "extract its text first, as pdftotext does"},
    {MARK("{\\rtf1"), "an RTF document", SAVE_AS_TEXT},
    {MARK("PK\3\4"), "a binary Office document or ZIP archive", SAVE_AS_TEXT ", or unpack it"},
    {MARK("\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"), "a binary Office document", SAVE_AS_TEXT},
    {MARK("\x1f\x8b\x08"), "a binary gzip archive", "unpack it"},
    {MARK("\x89PNG\r\n"), "a binary PNG image", RECOGNIZE_TEXT},
    {MARK("\xff\xd8\xff"), "a binary JPEG image", RECOGNIZE_TEXT},
};

static bool starts_with(struct source source, const char *mark, size_t length)
{
    return source.size >= length && memcmp(source.bytes, mark, length) == 0;
}

static bool check_kind(struct source source, sl_error *error)
{
    for (const struct kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        if (starts_with(source, kind->mark, kind->mark_length))
            return FAIL(error, SL_ERROR_ARGUMENT, "%s is %s, not text; %s", source.name, kind->name,
                        kind->remedy);
    return true;
}

static const struct encoding *marked_encoding(struct source source)
{
    for (const struct encoding *e = marked; e < marked + COUNT_OF(marked); e++)
        if (starts_with(source, e->mark, e->mark_length))
            return e;
    return NULL;
}

/* Logs have bells, backspaces and escapes, but text has hardly any codes below those. */
static bool check_not_binary(struct source source, sl_error *error)
{
    size_t odd = 0;
    for (size_t i = 0; i < source.size; i++)
        odd += (unsigned char)source.bytes[i] < '\a';
    if (odd > source.size / 100 + 1 || memchr(source.bytes, '\0', source.size))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is binary, not text; save the text as UTF-8", source.name);
    return true;
}

/* Overwrites `out`. Each unit that is no character becomes U+FFFD and is counted in *flaws. */
static bool convert(struct source source, const struct encoding *from, struct string *out, size_t *flaws,
                    sl_error *error)
{
    char *rest = (char *)source.bytes + from->mark_length, *target = out->items;
    size_t left = source.size - from->mark_length, room = out->capacity - 1;
    iconv_t converter = iconv_open("UTF-8", from->name);
    if ((intptr_t)converter == -1)
        return FAIL(error, SL_ERROR_UNSUPPORTED, "this system cannot decode %s; save the text as UTF-8",
                    from->name);

    for (*flaws = 0; iconv(converter, &rest, &left, &target, &room) == (size_t)-1; ++*flaws) {
        size_t skipped = MIN(left, from->unit);
        rest += skipped;
        left -= skipped;
        target = stpcpy(target, REPLACEMENT);
        room -= strlen(REPLACEMENT);
    }
    iconv_close(converter);
    *target = '\0';
    out->count = (size_t)(target - out->items);
    return true;
}

/* UTF-8 that was cut or spliced has few flaws among its wide characters. Older encodings have little else. */
static bool mostly_flaws(const struct string *text, size_t flaws)
{
    size_t wide = 0;
    for (size_t i = 0; i < text->count; i++)
        wide += (unsigned char)text->items[i] >= 0xc0;
    return 2 * flaws > wide;
}

static bool decode(struct source source, const sl_observer *observer, struct string *out, sl_error *error)
{
    const struct encoding *known = marked_encoding(source), *encoding = known ? known : &utf8;
    size_t flaws;
    if (!check_kind(source, error) || (!known && !check_not_binary(source, error)) ||
        !ARRAY_RESERVE(out, strlen(REPLACEMENT) * source.size + 1, error) ||
        !convert(source, encoding, out, &flaws, error) ||
        !check_not_binary((struct source){out->items, out->count, source.name}, error))
        return false;

    if (!known && mostly_flaws(out, flaws)) {
        observer_notice(observer, "%s is not UTF-8; reading it as %s", source.name, windows_1252.name);
        return convert(source, &windows_1252, out, &flaws, error);
    }
    if (flaws)
        observer_notice(observer, "%s has bytes that are not %s; reading them as U+FFFD", source.name,
                        encoding->name);
    return true;
}

/* A lone \r ends a line only in text that has no \n, as old Macs saved it. */
static size_t unify_line_ends(char *text)
{
    bool has_newline = strchr(text, '\n');
    char *target = text;
    for (const char *c = text; *c; c++)
        if (c[0] != '\r' || c[1] != '\n')
            *target++ = *c == '\r' && !has_newline ? '\n' : *c;
    *target = '\0';
    return (size_t)(target - text);
}

char *sl_text_decode(const void *bytes, size_t size, const char *name, size_t *length,
                     const sl_observer *observer, sl_error *error)
{
    sl_observer adopted = SL_OBSERVER_INIT;
    struct string text = {0};
    if (!api_adopt(&adopted, observer, "sl_observer", error) ||
        !decode((struct source){size ? bytes : "", size, name}, &adopted, &text, error)) {
        free(text.items);
        return NULL;
    }
    *length = unify_line_ends(text.items);
    return text.items;
}
