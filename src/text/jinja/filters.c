/* Jinja's filters: first those that take a single value, then those that iterate over their subject. */
#include "text/jinja/builtin.h"

#include "text/jinja/operator.h"
#include "text/jinja/print.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* str(v), as a plain string even if `v` is Markup. */
static value plain(struct vm *vm, value v)
{
    return str_with_safety(print_str(vm, v), false);
}

static value filter_default(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    bool lacking =
        value_truth(call->argument[1]) ? !value_truth(call->self) : call->self.kind == KIND_UNDEFINED;
    return lacking ? value_or(call->argument[0], EMPTY_STRING) : call->self;
}

static value filter_attr(struct vm *vm, const struct jinja_call *call)
{
    value name = need_string(vm, call->argument[0]);
    return value_or(operator_own_attribute(vm, need_defined(vm, call->self), name),
                    as_kind(name, KIND_UNDEFINED));
}

static value filter_string(struct vm *vm, const struct jinja_call *call)
{
    value s = print_str(vm, call->self);
    return str_with_safety(s, s.safe || call->variant);
}

static value filter_escape(struct vm *vm, const struct jinja_call *call)
{
    return str_escape_html(vm, call->variant ? plain(vm, call->self) : print_str(vm, call->self));
}

static value filter_center(struct vm *vm, const struct jinja_call *call)
{
    return str_pad(vm, print_str(vm, call->self), integer_or(vm, call->argument[0], 80), str_new(vm, " "),
                   SIDE_BOTH);
}

static value filter_replace(struct vm *vm, const struct jinja_call *call)
{
    return str_replace(vm, plain(vm, call->self), print_str(vm, call->argument[0]),
                       print_str(vm, call->argument[1]), integer_or(vm, call->argument[2], -1));
}

static value filter_format(struct vm *vm, const struct jinja_call *call)
{
    value positional = as_kind(call->rest.positional, KIND_TUPLE), keywords = call->rest.keywords;
    if (positional.count && keywords.count)
        vm_fail(vm, "'format' takes positional or keyword arguments, not both");
    return print_percent_format(vm, print_str(vm, call->self), keywords.count ? keywords : positional);
}

/* An indentation is a string or a number of spaces. */
static value indentation(struct vm *vm, value width)
{
    return width.kind == KIND_STRING ? width : operator_apply(vm, OP_MULTIPLY, str_new(vm, " "), width);
}

static value filter_indent(struct vm *vm, const struct jinja_call *call)
{
    value text = need_string(vm, call->self), out = cut(text, 0, 0);
    value indent = indentation(vm, value_or(call->argument[0], integer_value(4)));
    bool first = value_truth(call->argument[1]), blank = value_truth(call->argument[2]);
    str_put(vm, &text, "\n");
    value lines = str_split_lines(vm, text, false);
    for (size_t i = 0; i < lines.count; i++) {
        value line = items_of(lines)[i];
        /* The new line break is literal if the one that it replaces was. */
        if (i)
            str_write(vm, &out, "\n", 1, str_is_literal(text, line.start - text.start - 1));
        if (i ? blank || line.count : first)
            str_append(vm, &out, indent);
        str_append(vm, &out, line);
    }
    return out;
}

static value filter_truncate(struct vm *vm, const struct jinja_call *call)
{
    value end = need_string(vm, value_or(call->argument[2], str_new(vm, "...")));
    int64_t length = integer_or(vm, call->argument[0], 255), leeway = integer_or(vm, call->argument[3], 5);
    int64_t end_length = (int64_t)str_length(vm, end);
    if (length < end_length || leeway < 0)
        vm_fail(vm, "'truncate' has too small a length or leeway");
    if ((int64_t)value_length(vm, call->self) - leeway <= length)
        return call->self;
    value s = need_string(vm, call->self);
    s = cut(s, 0, str_offset(vm, s, (size_t)(length - end_length)));
    if (!value_truth(call->argument[1]))
        s = items_of(str_split(vm, s, str_new(vm, " "), 1, SIDE_RIGHT))[0];
    return operator_apply(vm, OP_ADD, s, end);
}

static value filter_wordcount(struct vm *vm, const struct jinja_call *call)
{
    value s = print_str(vm, call->self);
    vm_spend(vm, s.count);
    int64_t count = 0;
    bool in_word = false;
    for (size_t at = 0; at < s.count;) {
        int32_t c = str_next(s, &at);
        bool letter = c == '_' || char_is(c, CHAR_ALPHANUMERIC);
        count += letter && !in_word;
        in_word = letter;
    }
    return integer_value(count);
}

static value filter_tojson(struct vm *vm, const struct jinja_call *call)
{
    value indent = call->argument[1], separators = call->argument[2];
    struct json_style style = {
        .indent = is_given(indent) ? indentation(vm, indent) : NONE,
        .item_separator = str_new(vm, is_given(indent) ? "," : ", "),
        .key_separator = str_new(vm, ": "),
        .ascii = value_truth(call->argument[0]),
        .sort_keys = value_truth(call->argument[3]),
    };
    if (is_given(separators)) {
        separators = value_items(vm, separators);
        if (separators.count != 2)
            vm_fail(vm, "'tojson' needs two separators");
        style.item_separator = need_string(vm, items_of(separators)[0]);
        style.key_separator = need_string(vm, items_of(separators)[1]);
    }
    return print_json(vm, call->self, &style);
}

/* Prepares a number for strtod or strtoll: terminated, trimmed, and without underscores between digits.
 * Returns NULL if it has a character that C would accept and Python would not. */
static const char *number_text(struct vm *vm, value s)
{
    s = str_strip(vm, s, NONE, SIDE_BOTH);
    value text = EMPTY_STRING;
    for (size_t at = 0; at < s.count; at++) {
        char c = str_at(s, at);
        if (c == '\0' || c == '(')
            return NULL;
        if (c != '_' || !str_at_any(s, at - 1, "0123456789") || !str_at_any(s, at + 1, "0123456789"))
            str_write(vm, &text, &c, 1, false);
    }
    str_write(vm, &text, "", 1, false);
    return s.count ? str_bytes(text) : NULL;
}

/* These return MISSING if the value cannot be read as such a number. */
static value read_float(struct vm *vm, value v)
{
    if (is_number(need_defined(vm, v)))
        return float_value(need_number(vm, v));
    const char *text = v.kind == KIND_STRING ? number_text(vm, v) : NULL;
    if (!text || strpbrk(text, "xX"))
        return MISSING;
    char *end;
    double real = strtod(text, &end);
    return *end ? MISSING : float_value(real);
}

static value read_integer(struct vm *vm, value s, int64_t base)
{
    const char *text = number_text(vm, s);
    if (!text || base < 2 || base > 36)
        return MISSING;
    bool prefixed = (base == 2 || base == 8) && text[0] == '0' && char_radix(text[1]) == base && text[2];
    char *end;
    errno = 0;
    int64_t integer = strtoll(prefixed ? text + 2 : text, &end, (int)base);
    return *end || errno ? MISSING : integer_value(integer);
}

static value filter_float(struct vm *vm, const struct jinja_call *call)
{
    return value_or(read_float(vm, call->self), value_or(call->argument[0], float_value(0)));
}

static value filter_int(struct vm *vm, const struct jinja_call *call)
{
    value v = call->self;
    if (v.kind == KIND_STRING)
        v = value_or(read_integer(vm, v, integer_or(vm, call->argument[1], 10)), v);
    if (is_integer(v))
        return as_kind(v, KIND_INTEGER);
    v = read_float(vm, v);
    if (is_given(v) && isfinite(v.real))
        return operator_truncate(vm, v.real);
    return value_or(call->argument[0], integer_value(0));
}

static value filter_abs(struct vm *vm, const struct jinja_call *call)
{
    int sign = signbit(need_number(vm, call->self)) ? -1 : 1;
    return operator_apply(vm, OP_MULTIPLY, call->self, integer_value(sign));
}

static value filter_round(struct vm *vm, const struct jinja_call *call)
{
    double real = need_number(vm, call->self);
    int64_t digits = integer_or(vm, call->argument[0], 0);
    digits = MAX(MIN(digits, 100), -100);
    value method = need_string(vm, value_or(call->argument[1], str_new(vm, "common")));
    if (str_is(method, "ceil") || str_is(method, "floor")) {
        double scale = pow(10, (double)digits);
        double rounded = str_is(method, "ceil") ? ceil(real * scale) : floor(real * scale);
        return float_value((rounded + 0.0) / scale); /* Python rounds to an int, which has no -0 */
    }
    if (!str_is(method, "common"))
        vm_fail(vm, "'round' has no method '%.*s'", STR_SHOWN(method));
    if (digits < 0) {
        double unit = pow(10, (double)-digits);
        real = nearbyint(real / unit) * unit;
        return is_integer(call->self) ? operator_truncate(vm, real) : float_value(real);
    }
    if (is_integer(call->self))
        return as_kind(call->self, KIND_INTEGER);
    /* Scaling by a power of ten is inexact, so round by printing and reading back. */
    value text = EMPTY_STRING;
    str_printf(vm, &text, false, "%.*f", (int)digits, real);
    return read_float(vm, text);
}

/* ---- Filters that iterate ---- */

/* Filters that are lazy in Jinja do their work at once here. Their result still behaves as a generator: it is
 * always true, has no length, and can be iterated once. */
static value generator(struct vm *vm, value items)
{
    return LIST_OF(vm, KIND_GENERATOR, items);
}

/* The keys of a path such as "function.arguments.0". */
static value path_keys(struct vm *vm, value path)
{
    if (path.kind != KIND_STRING)
        return is_given(path) ? LIST_OF(vm, KIND_LIST, path) : EMPTY_LIST;
    value keys = str_split(vm, path, str_new(vm, "."), -1, SIDE_LEFT);
    for (size_t i = 0; i < keys.count; i++)
        items_of(keys)[i] = str_as_key(vm, items_of(keys)[i]);
    return keys;
}

/* Each item's value at a path, or the items themselves if no path is given. */
static value values_at(struct vm *vm, value items, value path, value fallback)
{
    value keys = path_keys(vm, path), out = EMPTY_LIST;
    for (size_t i = 0; i < items.count; i++) {
        value v = items_of(items)[i];
        vm_spend(vm, keys.count);
        for (size_t k = 0; k < keys.count; k++) {
            v = operator_item(vm, v, items_of(keys)[k]);
            if (v.kind == KIND_UNDEFINED && is_given(fallback))
                v = fallback;
        }
        list_push(vm, &out, v);
    }
    return out;
}

/* Like values_at, for comparing: strings are lowercased unless `case_sensitive` is true. */
static value sort_keys(struct vm *vm, value items, value path, value fallback, value case_sensitive)
{
    value keys = values_at(vm, items, path, fallback);
    for (size_t i = 0; !value_truth(case_sensitive) && i < keys.count; i++)
        if (items_of(keys)[i].kind == KIND_STRING)
            items_of(keys)[i] = str_change_case(vm, items_of(keys)[i], CASE_LOWER);
    return keys;
}

static value filter_length(struct vm *vm, const struct jinja_call *call)
{
    return integer_value((int64_t)value_length(vm, call->self));
}

static value filter_list(struct vm *vm, const struct jinja_call *call)
{
    return value_items(vm, call->self);
}

static value filter_items(struct vm *vm, const struct jinja_call *call)
{
    value dict = call->self.kind == KIND_UNDEFINED ? EMPTY_DICT : need_dict(vm, call->self);
    return generator(vm, dict_view(vm, dict, KIND_ITEMS));
}

static value filter_first(struct vm *vm, const struct jinja_call *call)
{
    value items = is_indexable(call->self) ? call->self : value_items(vm, call->self);
    if (call->self.kind == KIND_GENERATOR && items.count)
        items_of(call->self)[GENERATOR_REST] = cut(items, 1, items.count);
    return operator_item(vm, items, integer_value(0));
}

static value filter_last(struct vm *vm, const struct jinja_call *call)
{
    if (!is_sized(call->self))
        value_reject(vm, call->self, "something with a last item");
    return operator_item(vm, is_indexable(call->self) ? call->self : value_items(vm, call->self),
                         integer_value(-1));
}

static value filter_reverse(struct vm *vm, const struct jinja_call *call)
{
    bool text = call->self.kind == KIND_STRING;
    value reversed =
        operator_slice(vm, text ? call->self : value_items(vm, call->self), NONE, NONE, integer_value(-1));
    return text || call->self.kind == KIND_GENERATOR ? reversed : generator(vm, reversed);
}

static value filter_join(struct vm *vm, const struct jinja_call *call)
{
    value items = values_at(vm, value_items(vm, call->self), call->argument[1], NONE), out = EMPTY_STRING;
    value separator = print_str(vm, value_or(call->argument[0], EMPTY_STRING));
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            str_append(vm, &out, separator);
        str_append(vm, &out, print_str(vm, items_of(items)[i]));
    }
    return out;
}

static value filter_sum(struct vm *vm, const struct jinja_call *call)
{
    value items = values_at(vm, value_items(vm, call->self), call->argument[0], NONE);
    value sum = value_or(call->argument[1], integer_value(0));
    for (size_t i = 0; i < items.count; i++)
        sum = operator_apply(vm, OP_ADD, sum, items_of(items)[i]);
    return sum;
}

static value filter_min_max(struct vm *vm, const struct jinja_call *call)
{
    value items = value_items(vm, call->self);
    value keys = sort_keys(vm, items, call->argument[1], NONE, call->argument[0]);
    size_t best = 0;
    for (size_t i = 1; i < keys.count; i++)
        if (value_order(vm, items_of(keys)[i], items_of(keys)[best]) == (enum value_ordering)call->variant)
            best = i;
    return items.count ? items_of(items)[best] : UNDEFINED;
}

static value filter_unique(struct vm *vm, const struct jinja_call *call)
{
    value items = value_items(vm, call->self), seen = EMPTY_DICT, out = EMPTY_LIST;
    value keys = sort_keys(vm, items, call->argument[1], NONE, call->argument[0]);
    for (size_t i = 0; i < items.count; i++) {
        dict_set(vm, &seen, items_of(keys)[i], NONE);
        if (seen.count / 2 > out.count)
            list_push(vm, &out, items_of(items)[i]);
    }
    return generator(vm, out);
}

/* The attribute may list several paths, as in "name,age". An item's sort key is the list of those values. */
static value filter_sort(struct vm *vm, const struct jinja_call *call)
{
    value items = value_items(vm, call->self), paths = call->argument[2], keys = EMPTY_LIST;
    paths = paths.kind == KIND_STRING ? str_split(vm, paths, str_new(vm, ","), -1, SIDE_LEFT)
                                      : LIST_OF(vm, KIND_LIST, paths);
    for (size_t i = 0; i < items.count; i++)
        list_push(vm, &keys, EMPTY_LIST);
    for (size_t p = 0; p < paths.count; p++) {
        value column = sort_keys(vm, items, items_of(paths)[p], NONE, call->argument[1]);
        for (size_t i = 0; i < items.count; i++)
            list_push(vm, items_of(keys) + i, items_of(column)[i]);
    }
    return value_sort(vm, items, keys, value_truth(call->argument[0]));
}

static value filter_dictsort(struct vm *vm, const struct jinja_call *call)
{
    value by = need_string(vm, value_or(call->argument[1], str_new(vm, "key")));
    if (!str_is(by, "key") && !str_is(by, "value"))
        vm_fail(vm, "'dictsort' sorts by 'key' or by 'value'");
    value pairs = dict_view(vm, need_dict(vm, call->self), KIND_ITEMS);
    value keys = sort_keys(vm, pairs, integer_value(str_is(by, "key") ? 0 : 1), NONE, call->argument[0]);
    return value_sort(vm, pairs, keys, value_truth(call->argument[2]));
}

static value filter_groupby(struct vm *vm, const struct jinja_call *call)
{
    value items = value_items(vm, call->self), groups = EMPTY_LIST;
    value keys = sort_keys(vm, items, call->argument[0], call->argument[1], call->argument[2]);
    items = value_sort(vm, items, keys, false);
    keys = value_sort(vm, keys, keys, false);
    value names = values_at(vm, items, call->argument[0], call->argument[1]);
    for (size_t start = 0, end = 1; start < items.count; start = end++) {
        while (end < items.count && value_equal(vm, items_of(keys)[start], items_of(keys)[end]))
            end++;
        value group = LIST_OF(vm, KIND_TUPLE, items_of(names)[start], cut(items, start, end));
        group.group = true;
        list_push(vm, &groups, group);
    }
    return groups;
}

static size_t need_positive(struct vm *vm, value v)
{
    if (need_integer(vm, v) < 1)
        vm_fail(vm, "a count must be positive");
    return (size_t)v.integer;
}

static value filter_batch(struct vm *vm, const struct jinja_call *call)
{
    value items = value_items(vm, call->self), batches = EMPTY_LIST;
    size_t size = need_positive(vm, call->argument[0]);
    for (size_t start = 0; start < items.count; start += size) {
        value batch = cut(items, start, MIN(start + size, items.count));
        while (is_given(call->argument[1]) && batch.count < size)
            list_push(vm, &batch, call->argument[1]);
        list_push(vm, &batches, batch);
    }
    return generator(vm, batches);
}

static value filter_slice(struct vm *vm, const struct jinja_call *call)
{
    value items = value_items(vm, call->self), slices = EMPTY_LIST;
    size_t count = need_positive(vm, call->argument[0]);
    for (size_t i = 0, start = 0; i < count; i++) {
        bool longer = i < items.count % count;
        value slice = cut(items, start, start + items.count / count + (longer ? 1 : 0));
        start += slice.count;
        if (is_given(call->argument[1]) && !longer)
            list_push(vm, &slice, call->argument[1]);
        list_push(vm, &slices, slice);
    }
    return generator(vm, slices);
}

static value take_argument(struct vm *vm, struct jinja_args *arguments)
{
    if (!arguments->positional.count)
        vm_fail(vm, "a filter lacks the name of what to apply");
    return list_shift(&arguments->positional);
}

/* Applies the filter or test that the first argument names to each item, with the other arguments. */
static value apply_to_each(struct vm *vm, value items, struct jinja_args arguments, bool test)
{
    value name = need_string(vm, take_argument(vm, &arguments)), out = EMPTY_LIST;
    const struct builtin *builtin = builtin_find(test ? builtin_tests : builtin_filters, name);
    if (!builtin)
        builtin_unknown(vm, test ? "test" : "filter", name);
    for (size_t i = 0; i < items.count; i++)
        list_push(vm, &out, builtin_call(vm, builtin, items_of(items)[i], arguments));
    return out;
}

static value map_attribute(struct vm *vm, const struct jinja_call *call)
{
    return values_at(vm, call->self, call->argument[0], call->argument[1]);
}

static value filter_map(struct vm *vm, const struct jinja_call *call)
{
    static const struct builtin by_attribute = {"map", "attribute ?default", map_attribute, 0};
    if (!value_truth(call->self))
        return generator(vm, EMPTY_LIST);
    value items = value_items(vm, call->self);
    return generator(vm, call->rest.positional.count ? apply_to_each(vm, items, call->rest, false)
                                                     : builtin_call(vm, &by_attribute, items, call->rest));
}

enum { REJECT = 0, SELECT = 1, BY_ATTRIBUTE = 2 };

static value filter_select(struct vm *vm, const struct jinja_call *call)
{
    value out = EMPTY_LIST;
    if (!value_truth(call->self))
        return generator(vm, out);
    struct jinja_args arguments = call->rest;
    value items = value_items(vm, call->self), verdicts = items;
    if (call->variant & BY_ATTRIBUTE)
        verdicts = values_at(vm, items, take_argument(vm, &arguments), NONE);
    if (arguments.positional.count)
        verdicts = apply_to_each(vm, verdicts, arguments, true);
    vm_spend(vm, items.count);
    for (size_t i = 0; i < items.count; i++)
        if (value_truth(items_of(verdicts)[i]) == (call->variant & SELECT))
            list_push(vm, &out, items_of(items)[i]);
    return generator(vm, out);
}

const struct builtin builtin_filters[] = {
    {"default", "?default_value ?boolean", filter_default, 0},
    {"d", "?default_value ?boolean", filter_default, 0},
    {"attr", "name", filter_attr, 0},
    {"string", "", filter_string, false},
    {"safe", "", filter_string, true},
    {"escape", "", filter_escape, false},
    {"e", "", filter_escape, false},
    {"forceescape", "", filter_escape, true},
    {"lower", "", method_case, CASE_LOWER},
    {"upper", "", method_case, CASE_UPPER},
    {"capitalize", "", method_case, CASE_CAPITAL},
    {"title", "", method_case, CASE_WORDS},
    {"trim", "?chars", method_strip, SIDE_BOTH},
    {"center", "?width", filter_center, 0},
    {"replace", "old new ?count", filter_replace, 0},
    {"format", "*", filter_format, 0},
    {"indent", "?width ?first ?blank", filter_indent, 0},
    {"truncate", "?length ?killwords ?end ?leeway", filter_truncate, 0},
    {"wordcount", "", filter_wordcount, 0},
    {"tojson", "?ensure_ascii ?indent ?separators ?sort_keys", filter_tojson, 0},
    {"float", "?default", filter_float, 0},
    {"int", "?default ?base", filter_int, 0},
    {"abs", "", filter_abs, 0},
    {"round", "?precision ?method", filter_round, 0},
    {"length", "", filter_length, 0},
    {"count", "", filter_length, 0},
    {"list", "", filter_list, 0},
    {"items", "", filter_items, 0},
    {"first", "", filter_first, 0},
    {"last", "", filter_last, 0},
    {"reverse", "", filter_reverse, 0},
    {"join", "?d ?attribute", filter_join, 0},
    {"sum", "?attribute ?start", filter_sum, 0},
    {"min", "?case_sensitive ?attribute", filter_min_max, ORDER_LESS},
    {"max", "?case_sensitive ?attribute", filter_min_max, ORDER_MORE},
    {"unique", "?case_sensitive ?attribute", filter_unique, 0},
    {"sort", "?reverse ?case_sensitive ?attribute", filter_sort, 0},
    {"dictsort", "?case_sensitive ?by ?reverse", filter_dictsort, 0},
    {"groupby", "attribute ?default ?case_sensitive", filter_groupby, 0},
    {"batch", "linecount ?fill_with", filter_batch, 0},
    {"slice", "slices ?fill_with", filter_slice, 0},
    {"map", "*", filter_map, 0},
    {"select", "*", filter_select, SELECT},
    {"reject", "*", filter_select, REJECT},
    {"selectattr", "*", filter_select, SELECT | BY_ATTRIBUTE},
    {"rejectattr", "*", filter_select, REJECT | BY_ATTRIBUTE},
    {0},
};
