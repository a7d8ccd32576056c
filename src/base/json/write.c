#include "base/json/write.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <utf8proc.h>

void json_raw(struct json_writer *writer, const char *bytes, size_t length)
{
    sl_error ignored;
    if (!writer->stream) {
        writer->failed = writer->failed || !string_append(&writer->text, bytes, length, &ignored);
    } else if (length) {
        fwrite(bytes, 1, length, writer->stream);
        writer->last_printed = bytes[length - 1];
    }
}

void json_escape(struct json_writer *writer, const char *bytes, size_t length)
{
    static const char meanings[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    size_t plain = 0;
    for (size_t i = 0; i < length; i++) {
        unsigned char c = (unsigned char)bytes[i];
        if (c >= ' ' && c != '"' && c != '\\')
            continue;
        const char *known = memchr(meanings, c, sizeof meanings - 1);
        char escape[8];
        int size = known ? snprintf(escape, sizeof escape, "\\%c", letters[known - meanings])
                         : snprintf(escape, sizeof escape, "\\u%04x", c);
        json_raw(writer, bytes + plain, i - plain);
        json_raw(writer, escape, (size_t)size);
        plain = i + 1;
    }
    if (plain < length)
        json_raw(writer, bytes + plain, length - plain);
}

/* write_string recognizes this by its address. */
static const char null_mark[] = "";

const char *json_nullable(const char *text)
{
    return text ? text : null_mark;
}

static void write_string(struct json_writer *writer, const char *bytes, size_t length)
{
    if (bytes == null_mark) {
        json_raw(writer, "null", 4);
        return;
    }
    json_raw(writer, "\"", 1);
    size_t written = 0;
    for (size_t at = 0; at < length;) {
        int32_t code_point;
        ptrdiff_t size = utf8proc_iterate((const uint8_t *)bytes + at, (ptrdiff_t)(length - at), &code_point);
        if (size > 0 && !(writer->stream && code_point >= 0x7f && code_point < 0xa0)) {
            at += (size_t)size;
            continue;
        }
        char replacement[16] = "\xef\xbf\xbd";
        if (size > 0)
            snprintf(replacement, sizeof replacement, "\\u%04x", (unsigned)code_point);
        json_escape(writer, bytes + written, at - written);
        json_raw(writer, replacement, strlen(replacement));
        at += size > 0 ? (size_t)size : 1;
        written = at;
    }
    json_escape(writer, bytes + written, length - written);
    json_raw(writer, "\"", 1);
}

static void write_count(struct json_writer *writer, uint64_t count)
{
    char text[24];
    json_raw(writer, text, (size_t)snprintf(text, sizeof text, "%" PRIu64, count));
}

static void write_number(struct json_writer *writer, double number)
{
    char text[32] = "null";
    if (isfinite(number))
        snprintf(text, sizeof text, "%.7g", number);
    /* The program's locale may have a decimal comma. */
    char *comma = strchr(text, ',');
    if (comma)
        *comma = '.';
    json_raw(writer, text, strlen(text));
}

/* Writes one conversion, and returns the rest of the format. */
static const char *convert(struct json_writer *writer, const char *format, va_list *values)
{
    if (*format == 'g') {
        write_number(writer, va_arg(*values, double));
        return format + 1;
    }
    if (*format == 'z') {
        write_count(writer, va_arg(*values, size_t));
        return format + 2;
    }
    int length = *format == '.' ? va_arg(*values, int) : -1;
    const char *text = va_arg(*values, const char *);
    write_string(writer, text, length < 0 ? strlen(text) : (size_t)length);
    return strchr(format, 's') + 1;
}

void json_print(struct json_writer *writer, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    while (*format) {
        size_t plain = strcspn(format, "'%");
        json_raw(writer, format, plain);
        format += plain;
        if (*format == '%') {
            format = convert(writer, format + 1, &values);
        } else if (*format) {
            json_raw(writer, "\"", 1);
            format++;
        }
    }
    va_end(values);
}

static bool needs_comma(const struct json_writer *writer)
{
    const struct string *text = &writer->text;
    char last = text->count ? text->items[text->count - 1] : writer->last_printed;
    return last && last != '[' && last != '{';
}

void json_next(struct json_writer *writer)
{
    if (needs_comma(writer))
        json_raw(writer, ",", 1);
}

static void write_key(struct json_writer *writer, const char *key)
{
    json_print(writer, needs_comma(writer) ? ", %s: " : "%s: ", key);
}

void json_field_text(struct json_writer *writer, const char *key, const char *text)
{
    write_key(writer, key);
    json_print(writer, "%s", json_nullable(text));
}

void json_field_count(struct json_writer *writer, const char *key, uint64_t count)
{
    write_key(writer, key);
    write_count(writer, count);
}

void json_field_number(struct json_writer *writer, const char *key, double number)
{
    write_key(writer, key);
    write_number(writer, number);
}

void json_field_bool(struct json_writer *writer, const char *key, bool truth)
{
    write_key(writer, key);
    json_print(writer, truth ? "true" : "false");
}

void json_field_value(struct json_writer *writer, const char *key, json_object *value)
{
    write_key(writer, key);
    json_write_value(writer, value);
}

void json_write_value(struct json_writer *writer, json_object *value)
{
    json_type type = json_object_get_type(value);
    if (type == json_type_array) {
        json_raw(writer, "[", 1);
        for (size_t i = 0; i < json_length(value); i++) {
            if (i)
                json_raw(writer, ", ", 2);
            json_write_value(writer, json_object_array_get_idx(value, i));
        }
        json_raw(writer, "]", 1);
    } else if (type == json_type_object) {
        json_raw(writer, "{", 1);
        for (struct lh_entry *entry = json_object_get_object(value)->head; entry; entry = entry->next)
            json_field_value(writer, lh_entry_k(entry), lh_entry_v(entry));
        json_raw(writer, "}", 1);
    } else if (type == json_type_string) {
        write_string(writer, json_object_get_string(value), (size_t)json_object_get_string_len(value));
    } else {
        const char *text = json_object_to_json_string(value);
        writer->failed |= !text;
        json_raw(writer, text, text ? strlen(text) : 0);
    }
}
