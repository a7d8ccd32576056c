/* Cuts a template into lexemes, applying trim_blocks, lstrip_blocks and the + and - signs on tags. Comments
 * and raw tags never reach the parser. */
#pragma once

#include "text/jinja/str.h"

enum lexeme_type {
    LEXEME_END,
    LEXEME_DATA,      /* text outside tags */
    LEXEME_PRINT,     /* {{ */
    LEXEME_STATEMENT, /* {% */
    LEXEME_CLOSE,     /* }} or %} */
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_CONSTANT,
};

struct lexeme {
    enum lexeme_type type;
    int line;
    value spelling;
    value constant; /* for LEXEME_CONSTANT and LEXEME_DATA */
};

/* May be copied to look ahead. */
struct jinja_lexer {
    struct vm *vm;
    value source;
    size_t at, counted; /* `line` is the line of the offset `counted` */
    int line;
    char closer;     /* '}' or '%' inside a tag, 0 outside */
    unsigned braces; /* open braces in this tag; until they close, }} does not end it */
};

struct jinja_lexer lexer_start(struct vm *vm, const char *source, size_t length);
struct lexeme lexer_next(struct jinja_lexer *lexer);
