/* Filters, tests, methods and global functions. Each is a row in a table, and all are called alike. */
#pragma once

#include "text/jinja/str.h"

struct arguments {
    value positional, keywords; /* a list and a dict */
};

enum { PARAMETER_LIMIT = 4 };

struct call {
    value self;                      /* what is filtered or tested, or whose method it is */
    value argument[PARAMETER_LIMIT]; /* by parameter; missing if not given */
    struct arguments rest;           /* all of them, if the parameters are "*" */
    int variant;
};

struct builtin {
    const char *name;
    const char *parameters; /* names with spaces between; "?" before each optional one */
    value (*run)(struct vm *vm, const struct call *call); /* NULL if Python has it and we do not */
    int variant;                                          /* for rows that share a function */
};

/* Tables end with a row of zeros. */
extern const struct builtin builtin_globals[], builtin_tests[], builtin_scalar_filters[],
    builtin_list_filters[], builtin_string_methods[];

/* These give NULL for an unknown name. */
const struct builtin *builtin_find(const struct builtin *table, value name);
const struct builtin *builtin_filter(value name);
const struct builtin *builtin_test(value name);
_Noreturn void builtin_unknown(struct vm *vm, const char *sort, value name);

/* A KIND_FUNCTION value. */
enum { FUNCTION_BUILTIN, FUNCTION_SELF };
value builtin_bind(struct vm *vm, const struct builtin *builtin, value self);

/* A method bound to `self`. Missing if there is none. */
value builtin_method(struct vm *vm, value self, value name);

value builtin_call(struct vm *vm, const struct builtin *builtin, value self, struct arguments arguments);

void builtin_namespace_set(struct vm *vm, value namespace, value name, value v);

/* Optional arguments. */
static inline value value_or(value argument, value absent)
{
    return argument.kind == KIND_MISSING ? absent : argument;
}

static inline int64_t integer_or(struct vm *vm, value argument, int64_t absent)
{
    return is_given(argument) ? need_integer(vm, argument) : absent;
}
