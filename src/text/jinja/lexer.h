/* Cuts a template into lexemes, applying trim_blocks, lstrip_blocks and the + and - signs on tags. Comments
 * and raw tags never reach the parser. */
#pragma once

#include "text/jinja/str.h"

enum lexeme_type {
    LEXEME_END,
    LEXEME_DATA,
    LEXEME_PRINT,     /* {{ */
    LEXEME_STATEMENT, /* {% */
    LEXEME_CLOSE,     /* the end of either */
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_CONSTANT,
};

struct lexeme {
    enum lexeme_type type;
    int line;
    value spelling;
    value constant; /* of data too */
};

/* May be copied to look ahead. */
struct lexer {
    struct vm *vm;
    value source;
    size_t at;
    int line;
    char closer;     /* '}' or '%' inside a tag, 0 outside */
    unsigned braces; /* open in this tag: until they close, }} does not end it */
};

struct lexer lexer_start(struct vm *vm, const char *source, size_t length);
struct lexeme lexer_next(struct lexer *lexer);
