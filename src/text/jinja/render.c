/* The entry to the interpreter: converts the JSON variables to values, and the output to text and literal
 * ranges. */
#include "text/jinja.h"

#include "text/jinja/ast.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

enum {
    SOURCE_LIMIT = 1 * MIB,
    STEP_LIMIT = 250 * 1000 * 1000,
    /* A render may use BYTE_ALLOWANCE, plus BYTES_PER_INPUT_BYTE times the size of its variables. */
    BYTE_ALLOWANCE = 32 * MIB,
    BYTES_PER_INPUT_BYTE = 16,
    BYTES_PER_OUTPUT_BYTE = 32, /* the caller's memory limit must also cover tokenizing the output */
};

/* A JSON value whose json-c userdata is this address is wholly literal. */
static const char literal_tag;

json_object *jinja_literal(json_object *json)
{
    /* json-c keeps a float's source text in the userdata, and a float has no text to mark anyway. */
    if (json && !json_object_is_type(json, json_type_double))
        json_object_set_userdata(json, (void *)&literal_tag, NULL);
    return json;
}

/* The userdata of a string that is literal only in places. */
struct literal_ranges {
    size_t count;
    struct text_range items[];
};

json_object *jinja_literal_ranges(json_object *string, const struct text_ranges *ranges)
{
    struct literal_ranges *mark = string ? malloc(sizeof *mark + ranges->count * sizeof *mark->items) : NULL;
    if (!mark) {
        json_object_put(string);
        return NULL;
    }
    for (mark->count = 0; mark->count < ranges->count; mark->count++)
        mark->items[mark->count] = ranges->items[mark->count];
    json_object_set_userdata(string, mark, json_object_free_userdata);
    return string;
}

static value import_json(struct vm *vm, json_object *json, bool literal);

static value import_text(struct vm *vm, json_object *string, bool literal)
{
    const struct literal_ranges *mark = literal ? NULL : json_object_get_userdata(string);
    const char *bytes = json_object_get_string(string);
    value s = EMPTY_STRING;
    for (size_t i = 0; mark && i < mark->count; i++) {
        struct text_range range = mark->items[i];
        str_write(vm, &s, bytes + s.count, range.start - s.count, false);
        str_write(vm, &s, bytes + range.start, range.end - range.start, true);
    }
    str_write(vm, &s, bytes + s.count, (size_t)json_object_get_string_len(string) - s.count, literal);
    return s;
}

/* Returns `dict` with the object's members appended. */
static value import_members(struct vm *vm, json_object *object, bool literal, value dict)
{
    if (!json_object_is_type(object, json_type_object))
        return dict;
    list_reserve(vm, &dict, 2 * (uint64_t)json_object_object_length(object));
    json_object_object_foreach(object, name, member)
    {
        value key = EMPTY_STRING;
        str_write(vm, &key, name, strlen(name), literal);
        list_push(vm, &dict, key);
        list_push(vm, &dict, import_json(vm, member, literal));
    }
    return dict;
}

static value import_items(struct vm *vm, json_object *array, bool literal)
{
    value list = EMPTY_LIST;
    list_reserve(vm, &list, json_length(array));
    for (size_t i = 0; i < json_length(array); i++)
        list_push(vm, &list, import_json(vm, json_object_array_get_idx(array, i), literal));
    return list;
}

static value import_json(struct vm *vm, json_object *json, bool literal)
{
    vm_enter(vm);
    literal |= json_object_get_userdata(json) == &literal_tag;
    switch (json_object_get_type(json)) {
    case json_type_null: return NONE;
    case json_type_boolean: return boolean_value(json_object_get_boolean(json));
    case json_type_double: return float_value(json_object_get_double(json));
    case json_type_int:
        if (json_object_get_uint64(json) > INT64_MAX)
            return (value){
                .kind = KIND_INTEGER, .huge = true, .integer = (int64_t)json_object_get_uint64(json)};
        return integer_value(json_object_get_int64(json));
    case json_type_string: return import_text(vm, json, literal);
    case json_type_array: return import_items(vm, json, literal);
    default: return import_members(vm, json, literal, EMPTY_DICT);
    }
}

static bool export_output(value s, struct jinja_output *out, sl_error *error)
{
    for (size_t at = 0; s.block && s.block->any_literal && at < s.count; at++) {
        struct text_range range = {at, at};
        while (range.end < s.count && str_is_literal(s, range.end))
            range.end++;
        at = range.end;
        if (range.start < range.end && !ARRAY_PUSH(&out->literal, range, error))
            return false;
    }
    return string_append(&out->text, str_bytes(s), s.count, error);
}

static bool run(struct vm *vm, const struct jinja_input *input)
{
    if (setjmp(vm->on_failure))
        return false;
    /* A lookup stops at the first match, so the defaults go last. */
    value variables = import_members(vm, input->variables, false, EMPTY_DICT);
    variables = import_members(vm, input->defaults, false, variables);
    vm->byte_limit = MIN(vm->byte_limit, BYTE_ALLOWANCE + BYTES_PER_INPUT_BYTE * vm->bytes);
    interpret_template(vm, parse_template(vm, input->source, input->length), variables);

    /* Free everything but the output, to make room for the copy that the caller gets. */
    vm->collect_at = 0;
    vm_unpin(vm, 0);
    return true;
}

bool jinja_render(const struct jinja_input *input, struct jinja_output *out, sl_error *error)
{
    *out = (struct jinja_output){0};
    if (input->length > SOURCE_LIMIT)
        return FAIL(error, SL_ERROR_TEMPLATE,
                    "the template has %zu bytes, over the limit of %d; check that it is the right file",
                    input->length, SOURCE_LIMIT);
    /* Numbers and dates must not follow the locale of a program that embeds the library. */
    locale_t neutral = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!neutral)
        return FAIL_MEMORY(error);
    locale_t previous = uselocale(neutral);

    struct vm vm = {
        .error = error,
        .line = 1,
        .output = EMPTY_STRING,
        .step_limit = input->step_limit ? input->step_limit : STEP_LIMIT,
        .stack_start = (uintptr_t)__builtin_frame_address(0),
        .byte_limit = input->memory_limit ? input->memory_limit : UINT64_MAX,
    };
    bool ok = run(&vm, input);
    if (input->memory_limit &&
        MAX(vm.bytes, (uint64_t)BYTES_PER_OUTPUT_BYTE * vm.output.count) > input->memory_limit)
        ok =
            FAIL(error, SL_ERROR_BUDGET, "the template needs more memory than it may have; raise the budget");
    ok = ok && export_output(vm.output, out, error);
    out->refused = vm.refused;
    out->steps = vm.steps;
    out->peak_bytes = vm.peak_bytes;

    vm_free(&vm);
    uselocale(previous);
    freelocale(neutral);
    return ok;
}

void jinja_output_free(struct jinja_output *output)
{
    free(output->text.items);
    free(output->literal.items);
    *output = (struct jinja_output){0};
}
