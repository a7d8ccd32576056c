/* It knows the keywords that OpenAI and Anthropic allow in a strict schema. docs/apis.md lists them. */
#include "chat/reply/schema.h"

#include "base/arith.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <string.h>

/* Schemas are untrusted, and references and unions can make the work endless. */
enum {
    DEPTH_LIMIT = 200,
    STEP_LIMIT = 4 * 1000 * 1000,
    PATTERN_STEPS = 100,
    MATCH_LIMIT = 1000 * 1000,
    MATCH_HEAP_KIB = 1024,
};

struct check {
    json_object *root;
    size_t depth, steps;
};

/* Its address is the mark on a tool. */
static const char strict_tag;

void tool_make_strict(json_object *function)
{
    json_object_set_userdata(function, (void *)&strict_tag, NULL);
}

bool tool_is_strict(const json_object *function)
{
    return json_object_get_userdata((json_object *)function) == &strict_tag;
}

json_object *schema_referent(const json_object *root, const json_object *schema)
{
    const char *reference = json_string(schema, "$ref");
    json_object *target = NULL;
    if (reference && *reference == '#')
        json_pointer_get((json_object *)root, reference + 1, &target);
    return target;
}

static bool conforms(struct check *c, json_object *schema, json_object *value);

static bool is_number(const json_object *value)
{
    return json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
}

static bool is_of_type(json_object *value, json_object *type)
{
    const char *name = type ? json_object_get_string(type) : "";
    if (!is_number(value))
        return strcmp(name, json_type_to_name(json_object_get_type(value))) == 0;
    double number = json_object_get_double(value);
    return strcmp(name, "number") == 0 || (strcmp(name, "integer") == 0 && number == floor(number));
}

static bool equals(json_object *a, json_object *b)
{
    bool mixed = is_number(a) && is_number(b) && json_object_get_type(a) != json_object_get_type(b);
    return mixed ? json_object_get_double(a) == json_object_get_double(b) : json_object_equal(a, b);
}

static bool matches_any(struct check *c, json_object *value, const json_object *list,
                        bool (*matches)(json_object *value, json_object *item))
{
    for (size_t i = 0; i < json_length(list); i++, c->steps++)
        if (matches(value, json_object_array_get_idx(list, i)))
            return true;
    return false;
}

static bool fits_type(struct check *c, json_object *schema, json_object *value)
{
    json_object *type = json_member(schema, "type"), *choices = json_member(schema, "enum"), *constant;
    return (!type || is_of_type(value, type) || matches_any(c, value, type, is_of_type)) &&
           (!choices || matches_any(c, value, choices, equals)) &&
           (!json_object_object_get_ex(schema, "const", &constant) || equals(value, constant));
}

/* NaN if the schema has none, so that any comparison with it is false. */
static double bound(const json_object *schema, const char *key)
{
    json_object *member = json_member(schema, key);
    return is_number(member) ? json_object_get_double(member) : NAN;
}

static bool is_within(const json_object *schema, const char *least, const char *most, double number)
{
    return !(number < bound(schema, least) || number > bound(schema, most));
}

static bool fits_number(const json_object *schema, double number)
{
    double multiples = number / bound(schema, "multipleOf");
    return is_within(schema, "minimum", "maximum", number) &&
           !(number <= bound(schema, "exclusiveMinimum") || number >= bound(schema, "exclusiveMaximum") ||
             fabs(multiples - round(multiples)) > 1e-9);
}

/* A pattern that PCRE2 cannot read restricts nothing, since otherwise the tool could never be called. */
static bool fits_pattern(struct check *c, const char *pattern, const char *text, size_t length)
{
    int status;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                      PCRE2_UTF | PCRE2_ALT_BSUX | PCRE2_DOLLAR_ENDONLY, &status, &offset, NULL);
    c->steps += PATTERN_STEPS + strlen(pattern);
    if (!code)
        return true;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    status = PCRE2_ERROR_NOMEMORY;
    if (match && limits) {
        pcre2_set_match_limit(limits, MATCH_LIMIT);
        pcre2_set_heap_limit(limits, MATCH_HEAP_KIB);
        status = pcre2_match(code, (PCRE2_SPTR)text, length, 0, 0, match, limits);
    }
    if (status < PCRE2_ERROR_NOMATCH)
        c->steps += STEP_LIMIT;
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return status >= 0;
}

static bool fits_string(struct check *c, const json_object *schema, json_object *string)
{
    const char *text = json_object_get_string(string), *pattern = json_string(schema, "pattern");
    size_t length = (size_t)json_object_get_string_len(string), characters = 0;
    for (size_t i = 0; i < length; i++)
        characters += (text[i] & 0xc0) != 0x80;
    c->steps += length / 16;
    return is_within(schema, "minLength", "maxLength", (double)characters) &&
           (!pattern || fits_pattern(c, pattern, text, length));
}

static bool fits_array(struct check *c, const json_object *schema, const json_object *array)
{
    const json_object *first = json_member(schema, "prefixItems");
    bool ok = is_within(schema, "minItems", "maxItems", (double)json_length(array));
    for (size_t i = 0; ok && i < json_length(array); i++) {
        json_object *rule =
            i < json_length(first) ? json_object_array_get_idx(first, i) : json_member(schema, "items");
        ok = conforms(c, rule, json_object_array_get_idx(array, i));
    }
    return ok;
}

static bool fits_object(struct check *c, const json_object *schema, json_object *object)
{
    const json_object *required = json_member(schema, "required");
    for (size_t i = 0; i < json_length(required); i++, c->steps++) {
        const char *key = json_object_get_string(json_object_array_get_idx(required, i));
        if (key && !json_object_object_get_ex(object, key, NULL))
            return false;
    }
    json_object_object_foreach(object, key, member)
    {
        json_object *rule = json_member(json_member(schema, "properties"), key);
        if (!conforms(c, rule ? rule : json_member(schema, "additionalProperties"), member))
            return false;
    }
    return true;
}

static bool fits_kind(struct check *c, const json_object *schema, json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_int:
    case json_type_double: return fits_number(schema, json_object_get_double(value));
    case json_type_string: return fits_string(c, schema, value);
    case json_type_array: return fits_array(c, schema, value);
    case json_type_object: return fits_object(c, schema, value);
    default: return true;
    }
}

static size_t count_conforming(struct check *c, const json_object *schemas, json_object *value)
{
    size_t count = 0;
    for (size_t i = 0; i < json_length(schemas); i++)
        count += conforms(c, json_object_array_get_idx(schemas, i), value);
    return count;
}

static bool fits_subschemas(struct check *c, const json_object *schema, json_object *value)
{
    const json_object *all = json_member(schema, "allOf"), *any = json_member(schema, "anyOf"),
                      *one = json_member(schema, "oneOf");
    return conforms(c, schema_referent(c->root, schema), value) &&
           count_conforming(c, all, value) == json_length(all) && (!any || count_conforming(c, any, value)) &&
           (!one || count_conforming(c, one, value) == 1);
}

static bool conforms(struct check *c, json_object *schema, json_object *value)
{
    c->steps += c->depth < DEPTH_LIMIT ? 1 : STEP_LIMIT;
    if (c->steps >= STEP_LIMIT)
        return false;
    if (!json_object_is_type(schema, json_type_object))
        return !json_object_is_type(schema, json_type_boolean) || json_object_get_boolean(schema);
    c->depth++;
    bool ok = fits_type(c, schema, value) && fits_kind(c, schema, value) && fits_subschemas(c, schema, value);
    c->depth--;
    return ok;
}

bool tool_admits(const json_object *function, const struct string *arguments)
{
    if (!tool_is_strict(function))
        return true;
    struct check check = {.root = json_member(function, "parameters")};
    json_object *value = arguments->count
                             ? json_parse_object(arguments->items, arguments->count, "", &(sl_error){0})
                             : json_object_new_object();
    bool admitted = value && conforms(&check, check.root, value) && check.steps < STEP_LIMIT;
    json_object_put(value);
    return admitted;
}
