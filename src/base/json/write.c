#include "base/json/write.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

void json_raw(struct json_writer *writer, const char *bytes, size_t length)
{
    sl_error ignored;
    writer->failed = writer->failed || !string_append(&writer->text, bytes, length, &ignored);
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

/* Its address is what counts. */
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
    size_t sound = 0;
    for (size_t at = 0; at < length;) {
        int32_t code_point;
        ptrdiff_t size = utf8proc_iterate((const uint8_t *)bytes + at, (ptrdiff_t)(length - at), &code_point);
        if (size > 0) {
            at += (size_t)size;
            continue;
        }
        json_escape(writer, bytes + sound, at - sound);
        json_raw(writer, "\xef\xbf\xbd", 3);
        sound = ++at;
    }
    json_escape(writer, bytes + sound, length - sound);
    json_raw(writer, "\"", 1);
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

/* Returns the rest of the format. */
static const char *convert(struct json_writer *writer, const char *format, va_list *values)
{
    if (*format == 'g') {
        write_number(writer, va_arg(*values, double));
        return format + 1;
    }
    if (*format == 'z') {
        char text[24];
        json_raw(writer, text, (size_t)snprintf(text, sizeof text, "%zu", va_arg(*values, size_t)));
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

static void write_container(struct json_writer *writer, json_object *value, bool array)
{
    json_raw(writer, array ? "[" : "{", 1);
    for (size_t i = 0; i < json_length(value); i++) {
        json_raw(writer, ", ", i ? 2 : 0);
        json_write_value(writer, json_object_array_get_idx(value, i));
    }
    for (struct lh_entry *entry = array ? NULL : json_object_get_object(value)->head; entry;
         entry = entry->next) {
        json_print(writer, entry == json_object_get_object(value)->head ? "%s: " : ", %s: ",
                   (const char *)lh_entry_k(entry));
        json_write_value(writer, lh_entry_v(entry));
    }
    json_raw(writer, array ? "]" : "}", 1);
}

void json_write_value(struct json_writer *writer, json_object *value)
{
    json_type type = json_object_get_type(value);
    if (type == json_type_array || type == json_type_object) {
        write_container(writer, value, type == json_type_array);
    } else if (type == json_type_string) {
        write_string(writer, json_object_get_string(value), (size_t)json_object_get_string_len(value));
    } else {
        const char *text = json_object_to_json_string(value);
        writer->failed |= !text;
        json_raw(writer, text, text ? strlen(text) : 0);
    }
}

void json_next(struct json_writer *writer)
{
    if (writer->text.count && !strchr("[{", writer->text.items[writer->text.count - 1]))
        json_raw(writer, ",", 1);
}
