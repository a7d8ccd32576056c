/* The syntax tree, and the parser that makes it. Nodes stay pinned for the whole render. */
#pragma once

#include "text/jinja/builtin.h"
#include "text/jinja/lexer.h"
#include "text/jinja/operator.h"

/* Each with the members of struct node that it uses. */
enum node_type {
    NODE_CONSTANT,  /* constant */
    NODE_NAME,      /* name */
    NODE_LIST,      /* [operands] */
    NODE_TUPLE,     /* (operands) */
    NODE_DICT,      /* {operands}, keys and values in turn */
    NODE_ATTRIBUTE, /* subject.name */
    NODE_ITEM,      /* subject[operands] */
    NODE_SLICE,     /* subject[operands], three of them */
    NODE_CALL,      /* subject(operands) */
    NODE_FILTER,    /* subject | name(operands), with builtin */
    NODE_TEST,      /* subject is name(operands), with builtin */
    NODE_NOT,       /* not subject */
    NODE_SIGN,      /* constant * subject, for unary plus and minus */
    NODE_BINARY,    /* subject operation operands */
    NODE_CHAIN,     /* subject, then operands that are each a NODE_BINARY without one: a < b < c */
    NODE_AND,       /* subject and operands */
    NODE_OR,        /* subject or operands */
    NODE_CHOICE,    /* subject if condition else operands */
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
    NODE_CALL_BLOCK, /* the same for the caller, and subject, the call */
    NODE_BREAK,
    NODE_CONTINUE,
};

/* A macro takes these only if its body mentions them. */
enum special { SPECIAL_CALLER, SPECIAL_VARARGS, SPECIAL_KWARGS, SPECIAL_COUNT };
extern const char *const special_names[SPECIAL_COUNT];

struct node {
    enum node_type type;
    int line;
    union {
        value constant, name;
    };
    union {
        enum operation operation;
        const struct builtin *builtin; /* NULL if unknown, which is an error once it runs */
        unsigned specials;             /* a bit for each */
        bool recursive;
    };
    struct node *subject, *operands, *target, *condition, *body, *otherwise;
    struct node *next; /* among operands or statements */
};

/* Returns the template's first statement. */
const struct node *parse_template(struct vm *vm, const char *source, size_t length);

/* The rest is shared by the parser's two halves, expressions and statements. */

struct parser {
    struct vm *vm;
    struct lexer lexer;
    struct lexeme current;
    bool in_loop;
    unsigned specials;
};

struct node *parse_node(struct parser *parser, enum node_type type);
struct lexeme parse_advance(struct parser *parser);

/* `text` is a name or a symbol. */
bool parse_is_at(const struct parser *parser, const char *text);
bool parse_accept(struct parser *parser, const char *text);
void parse_expect(struct parser *parser, const char *text);
_Noreturn void parse_reject(struct parser *parser, const char *wanted);
value parse_name(struct parser *parser);

/* Whether another item follows in a list that is separated by commas and ends with `closer`. */
bool parse_more(struct parser *parser, bool first, const char *closer);

typedef struct node *parse_rule(struct parser *parser);
parse_rule parse_expression;
parse_rule parse_or;     /* an expression that leaves an `if` after it alone */
parse_rule parse_filter; /* after the bar, without its subject */

/* One item, or a tuple of several that needs no parentheses. */
struct node *parse_tuple(struct parser *parser, parse_rule *item);

/* Puts a node at the end of a list, and returns the new end. */
struct node **node_link(struct node **tail, struct node *node);
