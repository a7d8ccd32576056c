/* The methods of Python's str. */
#include "text/jinja/builtin.h"
#include "text/jinja/edit.h"
#include "text/jinja/operator.h"
#include "text/jinja/print.h"

/* What is put into a safe string gets escaped. */
static value inserted(struct vm *vm, value self, value piece)
{
    return self.safe ? edit_escape(vm, print_str(vm, piece)) : need_string(vm, piece);
}

static value method_case(struct vm *vm, const struct call *call)
{
    return edit_case(vm, call->self, call->variant);
}

static value method_strip(struct vm *vm, const struct call *call)
{
    return edit_strip(vm, call->self, call->argument[0], call->variant);
}

static value method_split(struct vm *vm, const struct call *call)
{
    return edit_split(vm, call->self, call->argument[0], integer_or(vm, call->argument[1], -1),
                      call->variant);
}

static value method_splitlines(struct vm *vm, const struct call *call)
{
    return edit_lines(vm, call->self, value_truth(call->argument[0]));
}

static value method_partition(struct vm *vm, const struct call *call)
{
    value s = call->self, nothing = cut(s, 0, 0);
    value parts = edit_split(vm, s, need_string(vm, call->argument[0]), 1, call->variant);
    if (parts.count == 1)
        return call->variant == SIDE_LEFT ? LIST_OF(vm, KIND_TUPLE, s, nothing, nothing)
                                          : LIST_OF(vm, KIND_TUPLE, nothing, nothing, s);
    value head = items_of(parts)[0], tail = items_of(parts)[1];
    return LIST_OF(vm, KIND_TUPLE, head, cut(s, head.count, s.count - tail.count), tail);
}

static value method_replace(struct vm *vm, const struct call *call)
{
    value old = need_string(vm, call->argument[0]), new = inserted(vm, call->self, call->argument[1]);
    return edit_replace(vm, call->self, old, new, integer_or(vm, call->argument[2], -1));
}

static value method_join(struct vm *vm, const struct call *call)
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

static value method_format(struct vm *vm, const struct call *call)
{
    return format_braces(vm, call->self, call->rest.positional, call->rest.keywords);
}

static value method_format_map(struct vm *vm, const struct call *call)
{
    return format_braces(vm, call->self, EMPTY_LIST, need_dict(vm, call->argument[0]));
}

static value method_pad(struct vm *vm, const struct call *call)
{
    value fill = need_string(vm, value_or(call->argument[1], str_new(vm, " ")));
    if (str_length(vm, fill) != 1)
        vm_fail(vm, "the fill must be one character");
    return edit_pad(vm, call->self, need_integer(vm, call->argument[0]), fill, call->variant);
}

static value method_zfill(struct vm *vm, const struct call *call)
{
    value s = call->self, out = cut(s, 0, str_at_any(s, 0, "+-"));
    int64_t width = MAX(need_integer(vm, call->argument[0]), 0) - out.count;
    str_append(vm, &out, edit_pad(vm, cut(s, out.count, s.count), width, str_new(vm, "0"), SIDE_LEFT));
    return out;
}

/* The part between the start and end that the searching methods take after their first argument. */
static value searched_part(struct vm *vm, const struct call *call)
{
    if (!is_given(call->argument[1]) && !is_given(call->argument[2]))
        return call->self;
    return operator_slice(vm, call->self, call->argument[1], call->argument[2], NONE);
}

static bool has_affix(struct vm *vm, value s, value affix, enum side side)
{
    vm_spend(vm, 1);
    if (need_string(vm, affix).count > s.count)
        return false;
    size_t start = side == SIDE_LEFT ? 0 : s.count - affix.count;
    return value_equal(vm, cut(s, start, start + affix.count), affix);
}

static value method_has_affix(struct vm *vm, const struct call *call)
{
    value s = searched_part(vm, call), affixes = call->argument[0];
    if (affixes.kind != KIND_TUPLE)
        return boolean_value(has_affix(vm, s, affixes, call->variant));
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(vm, s, items_of(affixes)[i], call->variant))
            return boolean_value(true);
    return boolean_value(false);
}

static value method_remove_affix(struct vm *vm, const struct call *call)
{
    value s = call->self, affix = call->argument[0];
    if (!has_affix(vm, s, affix, call->variant))
        return s;
    return call->variant == SIDE_LEFT ? cut(s, affix.count, s.count) : cut(s, 0, s.count - affix.count);
}

static value method_find(struct vm *vm, const struct call *call)
{
    value s = searched_part(vm, call), part = need_string(vm, call->argument[0]);
    size_t at = call->variant == SIDE_LEFT ? str_find(vm, s, part, 0) : str_find_last(vm, s, part);
    if (at == NOT_FOUND)
        return integer_value(-1);
    return integer_value((int64_t)str_length(vm, cut(call->self, 0, s.start - call->self.start + at)));
}

static value method_index(struct vm *vm, const struct call *call)
{
    value index = method_find(vm, call);
    if (index.integer < 0)
        vm_fail(vm, "'index' did not find '%.*s'", STR_SHOWN(call->argument[0]));
    return index;
}

static value method_count(struct vm *vm, const struct call *call)
{
    value s = searched_part(vm, call), part = need_string(vm, call->argument[0]);
    if (!part.count)
        return integer_value((int64_t)str_length(vm, s) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = str_find(vm, s, part, at)) != NOT_FOUND; at += part.count)
        count++;
    return integer_value(count);
}

static size_t count_characters(struct vm *vm, value s, bool (*wanted)(int32_t c))
{
    vm_spend(vm, s.count);
    size_t count = 0;
    for (size_t at = 0; at < s.count;)
        count += wanted(str_next(s, &at));
    return count;
}

static bool is_ascii(int32_t c)
{
    return c < 0x80;
}

static bool is_numeric(int32_t c)
{
    return char_is_alphanumeric(c) && !char_is_letter(c);
}

enum class { SPACE, LETTER, DIGIT, NUMERIC, ALPHANUMERIC, ASCII, PRINTABLE };

static value method_is_class(struct vm *vm, const struct call *call)
{
    static bool (*const members[])(int32_t) = {[SPACE] = char_is_space,
                                               [LETTER] = char_is_letter,
                                               [DIGIT] = char_is_digit,
                                               [NUMERIC] = is_numeric,
                                               [ALPHANUMERIC] = char_is_alphanumeric,
                                               [ASCII] = is_ascii,
                                               [PRINTABLE] = char_is_printable};
    if (!call->self.count)
        return boolean_value(call->variant == ASCII || call->variant == PRINTABLE);
    return boolean_value(count_characters(vm, call->self, members[call->variant]) ==
                         str_length(vm, call->self));
}

static value method_is_case(struct vm *vm, const struct call *call)
{
    bool cased =
        count_characters(vm, call->self, char_is_lower) || count_characters(vm, call->self, char_is_upper);
    return boolean_value(cased && value_equal(vm, call->self, method_case(vm, call)));
}

const struct builtin builtin_string_methods[] = {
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
    {"isspace", "", method_is_class, SPACE},
    {"isalpha", "", method_is_class, LETTER},
    {"isdecimal", "", method_is_class, DIGIT},
    {"isdigit", "", method_is_class, DIGIT},
    {"isnumeric", "", method_is_class, NUMERIC},
    {"isalnum", "", method_is_class, ALPHANUMERIC},
    {"isascii", "", method_is_class, ASCII},
    {"isprintable", "", method_is_class, PRINTABLE},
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
