/* The methods of Python's str, dict and list, and of Jinja's cycler. */
#include "text/jinja/builtin.h"

#include "text/jinja/operator.h"
#include "text/jinja/print.h"

/* Text that is inserted into Markup gets HTML-escaped. */
static value inserted(struct vm *vm, value self, value piece)
{
    return self.safe ? str_escape_html(vm, print_str(vm, piece)) : need_string(vm, piece);
}

value method_case(struct vm *vm, const struct jinja_call *call)
{
    value s = print_str(vm, call->self);
    s.safe &= call->variant != CASE_WORDS; /* Jinja's title filter returns a plain string */
    return str_change_case(vm, s, call->variant);
}

value method_strip(struct vm *vm, const struct jinja_call *call)
{
    return str_strip(vm, print_str(vm, call->self), call->argument[0], call->variant);
}

static value method_split(struct vm *vm, const struct jinja_call *call)
{
    return str_split(vm, call->self, call->argument[0], integer_or(vm, call->argument[1], -1), call->variant);
}

static value method_splitlines(struct vm *vm, const struct jinja_call *call)
{
    return str_split_lines(vm, call->self, value_truth(call->argument[0]));
}

static value method_partition(struct vm *vm, const struct jinja_call *call)
{
    value s = call->self, nothing = cut(s, 0, 0);
    value parts = str_split(vm, s, need_string(vm, call->argument[0]), 1, call->variant);
    if (parts.count == 1)
        return call->variant == SIDE_LEFT ? LIST_OF(vm, KIND_TUPLE, s, nothing, nothing)
                                          : LIST_OF(vm, KIND_TUPLE, nothing, nothing, s);
    value head = items_of(parts)[0], tail = items_of(parts)[1];
    return LIST_OF(vm, KIND_TUPLE, head, cut(s, head.count, s.count - tail.count), tail);
}

static value method_replace(struct vm *vm, const struct jinja_call *call)
{
    value old = need_string(vm, call->argument[0]), new = inserted(vm, call->self, call->argument[1]);
    return str_replace(vm, call->self, old, new, integer_or(vm, call->argument[2], -1));
}

static value method_join(struct vm *vm, const struct jinja_call *call)
{
    value items = value_items(vm, call->argument[0]), out = cut(call->self, 0, 0);
    vm_spend(vm, items.count);
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            str_append(vm, &out, call->self);
        str_append(vm, &out, inserted(vm, call->self, items_of(items)[i]));
    }
    return out;
}

static value method_format(struct vm *vm, const struct jinja_call *call)
{
    return print_brace_format(vm, call->self, call->rest.positional, call->rest.keywords);
}

static value method_format_map(struct vm *vm, const struct jinja_call *call)
{
    return print_brace_format(vm, call->self, EMPTY_LIST, need_dict(vm, call->argument[0]));
}

static value method_pad(struct vm *vm, const struct jinja_call *call)
{
    value fill = need_string(vm, value_or(call->argument[1], str_new(vm, " ")));
    if (str_length(vm, fill) != 1)
        vm_fail(vm, "the fill must be one character");
    return str_pad(vm, call->self, need_integer(vm, call->argument[0]), fill, call->variant);
}

static value method_zfill(struct vm *vm, const struct jinja_call *call)
{
    value s = call->self, out = cut(s, 0, str_at_any(s, 0, "+-") ? 1 : 0);
    int64_t width = MAX(need_integer(vm, call->argument[0]), 0) - out.count;
    str_append(vm, &out, str_pad(vm, cut(s, out.count, s.count), width, str_new(vm, "0"), SIDE_LEFT));
    return out;
}

/* self[start:end], for the methods whose second and third arguments are `start` and `end`. */
static value searched_part(struct vm *vm, const struct jinja_call *call)
{
    if (!is_given(call->argument[1]) && !is_given(call->argument[2]))
        return call->self;
    return operator_slice(vm, call->self, call->argument[1], call->argument[2], NONE);
}

static bool has_affix(struct vm *vm, value s, value affix, enum str_side side)
{
    vm_spend(vm, 1);
    if (need_string(vm, affix).count > s.count)
        return false;
    size_t start = side == SIDE_LEFT ? 0 : s.count - affix.count;
    return value_equal(vm, cut(s, start, start + affix.count), affix);
}

static value method_has_affix(struct vm *vm, const struct jinja_call *call)
{
    value s = searched_part(vm, call), affixes = call->argument[0];
    if (affixes.kind != KIND_TUPLE)
        return boolean_value(has_affix(vm, s, affixes, call->variant));
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(vm, s, items_of(affixes)[i], call->variant))
            return boolean_value(true);
    return boolean_value(false);
}

static value method_remove_affix(struct vm *vm, const struct jinja_call *call)
{
    value s = call->self, affix = call->argument[0];
    if (!has_affix(vm, s, affix, call->variant))
        return s;
    return call->variant == SIDE_LEFT ? cut(s, affix.count, s.count) : cut(s, 0, s.count - affix.count);
}

static value method_find(struct vm *vm, const struct jinja_call *call)
{
    value s = searched_part(vm, call), part = need_string(vm, call->argument[0]);
    size_t at = call->variant == SIDE_LEFT ? str_find(vm, s, part, 0) : str_find_last(vm, s, part);
    if (at == NOT_FOUND)
        return integer_value(-1);
    return integer_value((int64_t)str_length(vm, cut(call->self, 0, s.start - call->self.start + at)));
}

static value method_index(struct vm *vm, const struct jinja_call *call)
{
    value index = method_find(vm, call);
    if (index.integer < 0)
        vm_fail(vm, "'index' did not find '%.*s'", STR_SHOWN(call->argument[0]));
    return index;
}

static value method_count(struct vm *vm, const struct jinja_call *call)
{
    value s = searched_part(vm, call), part = need_string(vm, call->argument[0]);
    if (!part.count)
        return integer_value((int64_t)str_length(vm, s) + 1);
    int64_t count = 0;
    for (size_t at = str_find(vm, s, part, 0); at != NOT_FOUND; at = str_find(vm, s, part, at + part.count))
        count++;
    return integer_value(count);
}

static size_t count_class(struct vm *vm, value s, enum char_class wanted)
{
    vm_spend(vm, s.count);
    size_t count = 0;
    for (size_t at = 0; at < s.count;)
        count += char_is(str_next(s, &at), wanted);
    return count;
}

static value method_is_class(struct vm *vm, const struct jinja_call *call)
{
    if (!call->self.count)
        return boolean_value(call->variant == CHAR_ASCII || call->variant == CHAR_PRINTABLE);
    return boolean_value(count_class(vm, call->self, call->variant) == str_length(vm, call->self));
}

value method_is_case(struct vm *vm, const struct jinja_call *call)
{
    value s = print_str(vm, call->self);
    bool cased = count_class(vm, s, CHAR_LOWER) || count_class(vm, s, CHAR_UPPER);
    return boolean_value(cased && value_equal(vm, s, str_change_case(vm, s, call->variant)));
}

static const struct builtin string_methods[] = {
    {"strip", "?chars", method_strip, SIDE_BOTH},
    {"lstrip", "?chars", method_strip, SIDE_LEFT},
    {"rstrip", "?chars", method_strip, SIDE_RIGHT},
    {"split", "?sep ?maxsplit", method_split, SIDE_LEFT},
    {"rsplit", "?sep ?maxsplit", method_split, SIDE_RIGHT},
    {"splitlines", "?keepends", method_splitlines, 0},
    {"partition", "sep", method_partition, SIDE_LEFT},
    {"rpartition", "sep", method_partition, SIDE_RIGHT},
    {"startswith", "prefix ?start ?end", method_has_affix, SIDE_LEFT},
    {"endswith", "suffix ?start ?end", method_has_affix, SIDE_RIGHT},
    {"removeprefix", "prefix", method_remove_affix, SIDE_LEFT},
    {"removesuffix", "suffix", method_remove_affix, SIDE_RIGHT},
    {"find", "sub ?start ?end", method_find, SIDE_LEFT},
    {"rfind", "sub ?start ?end", method_find, SIDE_RIGHT},
    {"index", "sub ?start ?end", method_index, SIDE_LEFT},
    {"rindex", "sub ?start ?end", method_index, SIDE_RIGHT},
    {"count", "sub ?start ?end", method_count, 0},
    {"replace", "old new ?count", method_replace, 0},
    {"join", "iterable", method_join, 0},
    {"format", "*", method_format, 0},
    {"format_map", "mapping", method_format_map, 0},
    {"lower", "", method_case, CASE_LOWER},
    {"upper", "", method_case, CASE_UPPER},
    {"swapcase", "", method_case, CASE_SWAP},
    {"capitalize", "", method_case, CASE_CAPITAL},
    {"title", "", method_case, CASE_TITLE},
    {"center", "width ?fillchar", method_pad, SIDE_BOTH},
    {"ljust", "width ?fillchar", method_pad, SIDE_RIGHT},
    {"rjust", "width ?fillchar", method_pad, SIDE_LEFT},
    {"zfill", "width", method_zfill, 0},
    {"isspace", "", method_is_class, CHAR_SPACE},
    {"isalpha", "", method_is_class, CHAR_LETTER},
    {"isdecimal", "", method_is_class, CHAR_DIGIT},
    {"isdigit", "", method_is_class, CHAR_DIGIT},
    {"isnumeric", "", method_is_class, CHAR_NUMERIC},
    {"isalnum", "", method_is_class, CHAR_ALPHANUMERIC},
    {"isascii", "", method_is_class, CHAR_ASCII},
    {"isprintable", "", method_is_class, CHAR_PRINTABLE},
    {"islower", "", method_is_case, CASE_LOWER},
    {"isupper", "", method_is_case, CASE_UPPER},
    {"istitle", "", method_is_case, CASE_TITLE},
    {"casefold", "", NULL, 0},
    {"encode", "", NULL, 0},
    {"expandtabs", "", NULL, 0},
    {"isidentifier", "", NULL, 0},
    {"maketrans", "", NULL, 0},
    {"translate", "", NULL, 0},
    {0},
};

/* ---- Dicts, lists and cyclers ---- */

/* Lists and dicts are immutable here, so a copy can be the value itself. */
static value method_copy(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    return call->self;
}

static value method_view(struct vm *vm, const struct jinja_call *call)
{
    return dict_view(vm, call->self, call->variant);
}

static value method_get(struct vm *vm, const struct jinja_call *call)
{
    const value *item = dict_find(vm, call->self, need_hashable(vm, call->argument[0]));
    return item ? *item : value_or(call->argument[1], NONE);
}

static value method_list_count(struct vm *vm, const struct jinja_call *call)
{
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count; i++)
        count += value_equal(vm, items_of(call->self)[i], call->argument[0]);
    return integer_value(count);
}

static value method_list_index(struct vm *vm, const struct jinja_call *call)
{
    for (uint32_t i = 0; i < call->self.count; i++)
        if (value_equal(vm, items_of(call->self)[i], call->argument[0]))
            return integer_value(i);
    vm_fail(vm, "'index' did not find the item");
}

static value method_next(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    value items = items_of(call->self)[CYCLER_ITEMS];
    int64_t *position = &items_of(call->self)[CYCLER_POSITION].integer, current = *position;
    *position = (current + 1) % items.count;
    return items_of(items)[current];
}

static value method_reset(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    items_of(call->self)[CYCLER_POSITION].integer = 0;
    return NONE;
}

/* In Jinja's sandbox, a method that would modify a dict is undefined, even if the dict has a key of that
 * name. */
enum { FORBIDDEN = -1 };

static const struct builtin dict_methods[] = {
    {"get", "key ?default", method_get, 0},
    {"items", "", method_view, KIND_ITEMS},
    {"keys", "", method_view, KIND_KEYS},
    {"values", "", method_view, KIND_VALUES},
    {"copy", "", method_copy, 0},
    {"clear", "", NULL, FORBIDDEN},
    {"pop", "", NULL, FORBIDDEN},
    {"popitem", "", NULL, FORBIDDEN},
    {"setdefault", "", NULL, FORBIDDEN},
    {"update", "", NULL, FORBIDDEN},
    {0},
};

static const struct builtin list_methods[] = {
    {"count", "value", method_list_count, 0},
    {"index", "value", method_list_index, 0},
    {"copy", "", method_copy, 0},
    {0},
};

static const struct builtin cycler_methods[] = {
    {"next", "", method_next, 0},
    {"reset", "", method_reset, 0},
    {0},
};

value builtin_method(struct vm *vm, value self, value name)
{
    const struct builtin *method = NULL;
    if (self.kind == KIND_STRING)
        method = builtin_find(string_methods, name);
    else if (self.kind == KIND_DICT)
        method = builtin_find(dict_methods, name);
    else if (self.kind == KIND_CYCLER)
        method = builtin_find(cycler_methods, name);
    else if (is_indexable(self))
        method = builtin_find(list_methods, name);
    if (!method)
        return MISSING;
    return method->variant == FORBIDDEN ? as_kind(name, KIND_UNDEFINED) : builtin_bind(vm, method, self);
}
