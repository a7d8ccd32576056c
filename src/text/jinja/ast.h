/* A template's abstract syntax tree. parser.c builds it and interpret.c walks it. Nodes stay pinned for the
 * whole render. */
#pragma once

#include "text/jinja/builtin.h"
#include "text/jinja/operator.h"

/* Each comment shows the members of struct ast_node that the type uses. */
enum ast_type {
    NODE_CONSTANT,    /* constant */
    NODE_NAME,        /* name */
    NODE_LIST,        /* [operands] */
    NODE_TUPLE,       /* (operands) */
    NODE_DICT,        /* {operands}, keys and values alternating */
    NODE_ATTRIBUTE,   /* subject.name */
    NODE_ITEM,        /* subject[operands] */
    NODE_SLICE,       /* subject[operands], three of them */
    NODE_CALL,        /* subject(operands) */
    NODE_FILTER,      /* subject | name(operands), with builtin */
    NODE_TEST,        /* subject is name(operands), with builtin */
    NODE_NOT,         /* not subject */
    NODE_SIGN,        /* constant * subject, for unary plus and minus */
    NODE_BINARY,      /* subject operation operands; in a < b < c, condition is `< c`, with no subject */
    NODE_CONDITIONAL, /* body if subject else otherwise */
    /* Among a call's operands or a macro's parameters: */
    NODE_KEYWORD,         /* name=subject */
    NODE_SPREAD,          /* *subject */
    NODE_SPREAD_KEYWORDS, /* **subject */
    /* Statements: */
    NODE_PRINT,      /* subject */
    NODE_IF,         /* condition, body, otherwise */
    NODE_FOR,        /* target in subject if condition, recursive, body, otherwise */
    NODE_SET,        /* target = subject */
    NODE_CAPTURE,    /* body through the filters in operands, into target or else the output */
    NODE_WITH,       /* operands, each a NODE_SET, and body */
    NODE_MACRO,      /* name(operands), specials, body */
    NODE_CALL_BLOCK, /* (operands), specials and body define the caller; subject is the call */
    NODE_BREAK,
    NODE_CONTINUE,
};

/* A macro accepts these implicit arguments only if its body mentions them. */
enum macro_special { SPECIAL_CALLER, SPECIAL_VARARGS, SPECIAL_KWARGS, SPECIAL_COUNT };
extern const char *const special_names[SPECIAL_COUNT];

struct ast_node {
    enum ast_type type;
    int line;
    union {
        value constant, name;
    };
    union {
        enum binary_op operation;
        const struct builtin *builtin; /* NULL if unknown, which is an error only if it runs */
        unsigned specials;             /* a bit for each enum macro_special */
        bool recursive;
    };
    struct ast_node *subject, *operands, *target, *condition, *body, *otherwise;
    struct ast_node *next; /* among operands or statements */
};

/* Returns the template's first statement. */
const struct ast_node *parse_template(struct vm *vm, const char *source, size_t length);

/* Runs a template and appends its text to vm->output. */
void interpret_template(struct vm *vm, const struct ast_node *first, value variables);

/* `loop.name` in a for loop. Returns MISSING if there is no such attribute. */
value interpret_loop_attribute(struct vm *vm, value loop, value name);
