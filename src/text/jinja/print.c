#include "text/jinja/print.h"

#include "text/jinja/edit.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The fewest digits that read back as the same float. */
static void put_float(struct vm *vm, value *out, double real)
{
    if (!isfinite(real)) {
        str_put(vm, out, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    char text[32];
    int decimals = -1;
    do {
        vm_spend(vm, 32);
        snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (decimals < 16 && strtod(text, NULL) != real);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        str_put(vm, out, text);
    else
        str_printf(vm, out, false, "%.*f", MAX(decimals - exponent, 1), real);
}

static void put_number(struct vm *vm, value *out, value v)
{
    if (v.kind == KIND_FLOAT)
        put_float(vm, out, v.real);
    else if (v.huge)
        str_printf(vm, out, false, "%" PRIu64, (uint64_t)v.integer);
    else
        str_printf(vm, out, false, "%" PRId64, v.integer);
}

enum quoting { QUOTE_PYTHON, QUOTE_JSON, QUOTE_JSON_ASCII };

static bool needs_escape(int32_t c, char quote, enum quoting quoting)
{
    if (c < ' ' || c == quote || c == '\\')
        return true;
    return c > '~' && (quoting == QUOTE_PYTHON ? !char_is_printable(c) : quoting == QUOTE_JSON_ASCII);
}

static void put_escape(struct vm *vm, value *out, int32_t c, enum quoting quoting, bool literal)
{
    static const char letters[128] = {['"'] = '"',  ['\''] = '\'', ['\\'] = '\\', ['\n'] = 'n',
                                      ['\r'] = 'r', ['\t'] = 't',  ['\b'] = 'b',  ['\f'] = 'f'};
    bool python = quoting == QUOTE_PYTHON;
    if (c < 128 && letters[c] && !(python && (c == '\b' || c == '\f')))
        str_write(vm, out, (char[]){'\\', letters[c]}, 2, literal);
    else if (c <= 0xffff)
        str_printf(vm, out, literal, python && c <= 0xff ? "\\x%02x" : "\\u%04x", c);
    else if (python)
        str_printf(vm, out, literal, "\\U%08x", c);
    else
        str_printf(vm, out, literal, "\\u%04x\\u%04x", 0xd7c0 + (c >> 10), 0xdc00 + (c & 0x3ff));
}

static void put_quoted(struct vm *vm, value *out, value s, enum quoting quoting)
{
    vm_spend(vm, s.count / 4);
    bool single = quoting == QUOTE_PYTHON &&
                  (!memchr(str_bytes(s), '\'', s.count) || memchr(str_bytes(s), '"', s.count));
    const char *quote = single ? "'" : "\"";
    str_put(vm, out, quote);
    size_t copied = 0;
    for (size_t at = 0; at < s.count;) {
        size_t start = at;
        int32_t c = str_next(s, &at);
        if (!needs_escape(c, *quote, quoting))
            continue;
        str_append(vm, out, cut(s, copied, start));
        put_escape(vm, out, c, quoting, str_is_literal(s, start));
        copied = at;
    }
    str_append(vm, out, cut(s, copied, s.count));
    str_put(vm, out, quote);
}

static void put_repr(struct vm *vm, value *out, value v);

static void put_items(struct vm *vm, value *out, const char *opener, value v, const char *closer)
{
    vm_enter(vm);
    str_put(vm, out, opener);
    for (size_t i = 0; i < v.count; i++) {
        if (i)
            str_put(vm, out, v.kind == KIND_DICT && i % 2 ? ": " : ", ");
        put_repr(vm, out, items_of(v)[i]);
    }
    str_put(vm, out, closer);
}

static void put_repr(struct vm *vm, value *out, value v)
{
    switch (v.kind) {
    case KIND_UNDEFINED: str_put(vm, out, "Undefined"); break;
    case KIND_NONE: str_put(vm, out, "None"); break;
    case KIND_BOOLEAN: str_put(vm, out, v.integer ? "True" : "False"); break;
    case KIND_INTEGER:
    case KIND_FLOAT: put_number(vm, out, v); break;
    case KIND_STRING:
        str_put(vm, out, v.safe ? "Markup(" : "");
        put_quoted(vm, out, v, QUOTE_PYTHON);
        str_put(vm, out, v.safe ? ")" : "");
        break;
    case KIND_LIST: put_items(vm, out, "[", v, "]"); break;
    case KIND_TUPLE: put_items(vm, out, "(", v, v.count == 1 ? ",)" : ")"); break;
    case KIND_DICT: put_items(vm, out, "{", v, "}"); break;
    case KIND_KEYS:
    case KIND_VALUES:
    case KIND_ITEMS:
        str_put(vm, out, value_type(v));
        put_items(vm, out, "([", v, "])");
        break;
    case KIND_NAMESPACE: put_items(vm, out, "<Namespace {", items_of(v)[NAMESPACE_DICT], "}>"); break;
    default: vm_fail(vm, "printing a %s is not supported", value_type(v));
    }
}

value print_repr(struct vm *vm, value v)
{
    value out = EMPTY_STRING;
    put_repr(vm, &out, v);
    return out;
}

value print_str(struct vm *vm, value v)
{
    return v.kind == KIND_STRING ? v : v.kind == KIND_UNDEFINED ? EMPTY_STRING : print_repr(vm, v);
}

struct json_writer {
    struct vm *vm;
    const struct json_style *style;
    value out;
    int level;
};

static void put_json(struct json_writer *writer, value v);

static void put_json_break(struct json_writer *writer)
{
    if (!is_given(writer->style->indent))
        return;
    str_put(writer->vm, &writer->out, "\n");
    str_repeat(writer->vm, &writer->out, writer->style->indent, writer->level);
}

static void put_json_member(struct json_writer *writer, value key, value item)
{
    if (key.kind != KIND_STRING && key.kind != KIND_NONE && !is_number(key))
        value_reject(writer->vm, key, "a JSON key");
    const char *quote = key.kind == KIND_STRING ? "" : "\"";
    str_put(writer->vm, &writer->out, quote);
    put_json(writer, key);
    str_put(writer->vm, &writer->out, quote);
    str_append(writer->vm, &writer->out, writer->style->key_separator);
    put_json(writer, item);
}

static value sort_dict(struct vm *vm, value dict)
{
    value pairs = value_sort(vm, dict_view(vm, dict, KIND_ITEMS), dict_view(vm, dict, KIND_KEYS), false);
    value sorted = EMPTY_DICT;
    for (size_t i = 0; i < pairs.count; i++)
        list_extend(vm, &sorted, items_of(pairs)[i]);
    return sorted;
}

static void put_json_container(struct json_writer *writer, value v)
{
    struct vm *vm = writer->vm;
    bool object = v.kind == KIND_DICT;
    if (object && writer->style->sort_keys)
        v = sort_dict(vm, v);
    vm_enter(vm);
    str_put(vm, &writer->out, object ? "{" : "[");
    writer->level++;
    for (size_t i = 0; i < v.count; i += 1 + object) {
        if (i)
            str_append(vm, &writer->out, writer->style->item_separator);
        put_json_break(writer);
        if (object)
            put_json_member(writer, items_of(v)[i], items_of(v)[i + 1]);
        else
            put_json(writer, items_of(v)[i]);
    }
    writer->level--;
    if (v.count)
        put_json_break(writer);
    str_put(vm, &writer->out, object ? "}" : "]");
}

static void put_json(struct json_writer *writer, value v)
{
    struct vm *vm = writer->vm;
    value *out = &writer->out;
    if (v.kind == KIND_STRING)
        put_quoted(vm, out, v, writer->style->ascii ? QUOTE_JSON_ASCII : QUOTE_JSON);
    else if (v.kind == KIND_DICT || v.kind == KIND_LIST || v.kind == KIND_TUPLE)
        put_json_container(writer, v);
    else if (v.kind == KIND_NONE)
        str_put(vm, out, "null");
    else if (v.kind == KIND_BOOLEAN)
        str_put(vm, out, v.integer ? "true" : "false");
    else if (v.kind == KIND_FLOAT && !isfinite(v.real))
        str_put(vm, out, isnan(v.real) ? "NaN" : v.real < 0 ? "-Infinity" : "Infinity");
    else if (is_number(v))
        put_number(vm, out, v);
    else
        value_reject(vm, v, "something that JSON can hold");
}

value print_json(struct vm *vm, value v, const struct json_style *style)
{
    struct json_writer writer = {vm, style, EMPTY_STRING, 0};
    put_json(&writer, v);
    return writer.out;
}
