/* A recursive-descent parser for Jinja, with one lexeme of lookahead. */
#include "text/jinja/ast.h"

#include "text/jinja/lexer.h"

const char *const special_names[SPECIAL_COUNT] = {"caller", "varargs", "kwargs"};

struct jinja_parser {
    struct vm *vm;
    struct jinja_lexer lexer;
    struct lexeme current;
    bool in_loop;      /* `break` and `continue` are allowed */
    unsigned specials; /* those mentioned so far in the innermost macro */
};

typedef struct ast_node *parse_rule(struct jinja_parser *parser);
static parse_rule parse_expression, parse_statements;

static struct ast_node *new_node(struct jinja_parser *parser, enum ast_type type, struct ast_node *subject)
{
    struct ast_node *node = (struct ast_node *)vm_allocate(parser->vm, sizeof *node, false)->data;
    node->type = type;
    node->line = parser->current.line;
    node->subject = subject;
    return node;
}

/* Appends a node at a list's tail, and returns the new tail. */
static struct ast_node **node_link(struct ast_node **tail, struct ast_node *node)
{
    *tail = node;
    return &node->next;
}

static struct ast_node *constant_node(struct jinja_parser *parser, value v)
{
    struct ast_node *node = new_node(parser, NODE_CONSTANT, NULL);
    node->constant = v;
    return node;
}

static struct lexeme advance(struct jinja_parser *parser)
{
    struct lexeme passed = parser->current;
    parser->current = lexer_next(&parser->lexer);
    return passed;
}

static bool spells(struct lexeme lexeme, const char *text)
{
    return (lexeme.type == LEXEME_NAME || lexeme.type == LEXEME_SYMBOL) && str_is(lexeme.spelling, text);
}

static bool is_at(const struct jinja_parser *parser, const char *text)
{
    return spells(parser->current, text);
}

static bool is_followed_by(const struct jinja_parser *parser, const char *text)
{
    struct jinja_lexer ahead = parser->lexer;
    return spells(lexer_next(&ahead), text);
}

static bool accept(struct jinja_parser *parser, const char *text)
{
    if (!is_at(parser, text))
        return false;
    advance(parser);
    return true;
}

static _Noreturn void reject(struct jinja_parser *parser, const char *wanted)
{
    if (parser->current.type == LEXEME_END)
        vm_fail(parser->vm, "expected %s, but the template ends", wanted);
    vm_fail(parser->vm, "expected %s, not '%.*s'", wanted, STR_SHOWN(parser->current.spelling));
}

static void expect(struct jinja_parser *parser, const char *text)
{
    if (accept(parser, text))
        return;
    value quoted = EMPTY_STRING;
    str_printf(parser->vm, &quoted, false, "'%s'%c", text, '\0');
    reject(parser, str_bytes(quoted));
}

static value parse_name(struct jinja_parser *parser)
{
    if (parser->current.type != LEXEME_NAME)
        reject(parser, "a name");
    return advance(parser).spelling;
}

/* Consumes a name, and makes a node that has it. */
static struct ast_node *parse_named(struct jinja_parser *parser, enum ast_type type, struct ast_node *subject)
{
    struct ast_node *node = new_node(parser, type, subject);
    node->name = parse_name(parser);
    return node;
}

/* Consumes the comma or the `closer` in a list, and returns whether another item follows. */
static bool has_more(struct jinja_parser *parser, bool first, const char *closer)
{
    if (first || accept(parser, ","))
        return !accept(parser, closer);
    expect(parser, closer);
    return false;
}

/* Parses one item, or several as a tuple without parentheses. */
static struct ast_node *parse_tuple(struct jinja_parser *parser, parse_rule *item)
{
    struct ast_node *first = item(parser);
    if (!is_at(parser, ","))
        return first;
    struct ast_node *tuple = new_node(parser, NODE_TUPLE, NULL), **tail = node_link(&tuple->operands, first);
    while (accept(parser, ",") && parser->current.type != LEXEME_CLOSE && !is_at(parser, ")"))
        tail = node_link(tail, item(parser));
    return tuple;
}

/* ---- Expressions ---- */

static struct ast_node *parse_word(struct jinja_parser *parser)
{
    if (accept(parser, "true") || accept(parser, "True"))
        return constant_node(parser, boolean_value(true));
    if (accept(parser, "false") || accept(parser, "False"))
        return constant_node(parser, boolean_value(false));
    if (accept(parser, "none") || accept(parser, "None"))
        return constant_node(parser, NONE);
    struct ast_node *node = parse_named(parser, NODE_NAME, NULL);
    for (unsigned i = 0; i < SPECIAL_COUNT; i++)
        if (str_is(node->name, special_names[i]))
            parser->specials |= 1u << i;
    return node;
}

static struct ast_node *parse_constant(struct jinja_parser *parser)
{
    struct ast_node *node = constant_node(parser, parser->current.constant);
    advance(parser);
    while (node->constant.kind == KIND_STRING && parser->current.constant.kind == KIND_STRING)
        str_append(parser->vm, &node->constant, advance(parser).constant);
    return node;
}

static struct ast_node *parse_collection(struct jinja_parser *parser, enum ast_type type, const char *closer)
{
    struct ast_node *node = new_node(parser, type, NULL), **tail = &node->operands;
    for (bool first = true; has_more(parser, first, closer); first = false) {
        tail = node_link(tail, parse_expression(parser));
        if (type == NODE_DICT) {
            expect(parser, ":");
            tail = node_link(tail, parse_expression(parser));
        }
    }
    return node;
}

static struct ast_node *parse_primary(struct jinja_parser *parser)
{
    if (parser->current.type == LEXEME_NAME)
        return parse_word(parser);
    if (parser->current.type == LEXEME_CONSTANT)
        return parse_constant(parser);
    if (accept(parser, "["))
        return parse_collection(parser, NODE_LIST, "]");
    if (accept(parser, "{"))
        return parse_collection(parser, NODE_DICT, "}");
    if (!accept(parser, "("))
        reject(parser, "an expression");
    struct ast_node *node =
        is_at(parser, ")") ? new_node(parser, NODE_TUPLE, NULL) : parse_tuple(parser, parse_expression);
    expect(parser, ")");
    return node;
}

static struct ast_node *parse_argument(struct jinja_parser *parser)
{
    if (accept(parser, "*"))
        return new_node(parser, NODE_SPREAD, parse_expression(parser));
    if (accept(parser, "**"))
        return new_node(parser, NODE_SPREAD_KEYWORDS, parse_expression(parser));
    if (parser->current.type != LEXEME_NAME || !is_followed_by(parser, "="))
        return parse_expression(parser);
    struct ast_node *keyword = parse_named(parser, NODE_KEYWORD, NULL);
    expect(parser, "=");
    keyword->subject = parse_expression(parser);
    return keyword;
}

/* Starts after the parenthesis. */
static struct ast_node *parse_arguments(struct jinja_parser *parser, struct ast_node *call)
{
    bool positional = true;
    for (struct ast_node **tail = &call->operands; has_more(parser, !call->operands, ")");) {
        struct ast_node *argument = parse_argument(parser);
        if (argument->type < NODE_KEYWORD && !positional)
            vm_fail(parser->vm, "a positional argument follows a keyword argument");
        positional = argument->type < NODE_KEYWORD;
        tail = node_link(tail, argument);
    }
    return call;
}

static struct ast_node *parse_bound(struct jinja_parser *parser)
{
    bool absent = is_at(parser, ":") || is_at(parser, "]");
    return absent ? constant_node(parser, NONE) : parse_expression(parser);
}

static struct ast_node *parse_subscript(struct jinja_parser *parser, struct ast_node *subject)
{
    struct ast_node *node = new_node(parser, NODE_ITEM, subject);
    struct ast_node **tail = node_link(&node->operands, parse_tuple(parser, parse_bound));
    if (accept(parser, ":")) {
        node->type = NODE_SLICE;
        tail = node_link(tail, parse_bound(parser));
        node_link(tail, accept(parser, ":") ? parse_bound(parser) : constant_node(parser, NONE));
    }
    expect(parser, "]");
    return node;
}

static struct ast_node *parse_dot(struct jinja_parser *parser, struct ast_node *subject)
{
    if (parser->current.constant.kind != KIND_INTEGER)
        return parse_named(parser, NODE_ATTRIBUTE, subject);
    struct ast_node *node = new_node(parser, NODE_ITEM, subject);
    node->operands = parse_constant(parser);
    return node;
}

static struct ast_node *parse_postfix(struct jinja_parser *parser, struct ast_node *node)
{
    for (;;) {
        if (accept(parser, "."))
            node = parse_dot(parser, node);
        else if (accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (accept(parser, "("))
            node = parse_arguments(parser, new_node(parser, NODE_CALL, node));
        else
            return node;
    }
}

/* Starts after the bar. */
static struct ast_node *parse_filter(struct jinja_parser *parser, struct ast_node *subject)
{
    struct ast_node *node = parse_named(parser, NODE_FILTER, subject);
    node->builtin = builtin_find(builtin_filters, node->name);
    return accept(parser, "(") ? parse_arguments(parser, node) : node;
}

/* A test may take one argument without parentheses, as in `n is divisibleby 3`. */
static bool is_at_bare_argument(const struct jinja_parser *parser)
{
    if (parser->current.type == LEXEME_NAME)
        return !is_at(parser, "else") && !is_at(parser, "or") && !is_at(parser, "and");
    return parser->current.type == LEXEME_CONSTANT || is_at(parser, "[") || is_at(parser, "{");
}

static struct ast_node *parse_test(struct jinja_parser *parser, struct ast_node *subject)
{
    bool negated = accept(parser, "not");
    struct ast_node *node = parse_named(parser, NODE_TEST, subject);
    node->builtin = builtin_find(builtin_tests, node->name);
    if (accept(parser, "("))
        parse_arguments(parser, node);
    else if (is_at_bare_argument(parser))
        node->operands = parse_postfix(parser, parse_primary(parser));
    return negated ? new_node(parser, NODE_NOT, node) : node;
}

static struct ast_node *parse_signed(struct jinja_parser *parser)
{
    vm_enter(parser->vm);
    bool minus = accept(parser, "-");
    if (!minus && !accept(parser, "+"))
        return parse_postfix(parser, parse_primary(parser));
    struct ast_node *node = new_node(parser, NODE_SIGN, parse_signed(parser));
    node->constant = integer_value(minus ? -1 : 1);
    return node;
}

static struct ast_node *parse_filtered(struct jinja_parser *parser)
{
    for (struct ast_node *node = parse_signed(parser);;) {
        if (accept(parser, "|"))
            node = parse_filter(parser, node);
        else if (accept(parser, "is"))
            node = parse_test(parser, node);
        else if (accept(parser, "("))
            node = parse_arguments(parser, new_node(parser, NODE_CALL, node));
        else
            return node;
    }
}

enum { LOWEST_PRECEDENCE, COMPARISON_PRECEDENCE = 2 };

static int precedence(enum binary_op operation)
{
    static const int levels[] = {
        [OP_OR] = 0,       [OP_AND] = 1,    [OP_ADD] = 3,          [OP_SUBTRACT] = 3, [OP_CONCATENATE] = 4,
        [OP_MULTIPLY] = 5, [OP_DIVIDE] = 5, [OP_FLOOR_DIVIDE] = 5, [OP_MODULO] = 5,   [OP_POWER] = 6};
    return operation < OP_EQUAL ? levels[operation] : COMPARISON_PRECEDENCE;
}

/* Consumes an operator of at least this precedence and returns its node. Returns NULL if there is none. */
static struct ast_node *parse_operator(struct jinja_parser *parser, int lowest)
{
    for (enum binary_op operation = OP_OR; operation <= OP_NOT_IN; operation++) {
        if (precedence(operation) < lowest)
            continue;
        if (operation == OP_NOT_IN && is_at(parser, "not") && is_followed_by(parser, "in"))
            advance(parser);
        else if (!is_at(parser, operator_symbols[operation]))
            continue;
        struct ast_node *node = new_node(parser, NODE_BINARY, NULL);
        node->operation = operation;
        advance(parser);
        return node;
    }
    return NULL;
}

/* Precedence climbing. In Jinja all operators are left-associative, even `**`. */
static struct ast_node *parse_binary(struct jinja_parser *parser, int lowest)
{
    vm_enter(parser->vm);
    struct ast_node *left = lowest <= COMPARISON_PRECEDENCE && accept(parser, "not")
                                ? new_node(parser, NODE_NOT, parse_binary(parser, COMPARISON_PRECEDENCE))
                                : parse_filtered(parser);
    for (struct ast_node *previous = NULL, *node; (node = parse_operator(parser, lowest)); previous = node) {
        node->operands = parse_binary(parser, precedence(node->operation) + 1);
        if (previous && previous->operation >= OP_EQUAL && node->operation >= OP_EQUAL) {
            /* A chain, as in a < b < c. Its failures name the line where it ends. */
            previous->condition = node;
            left->line = parser->current.line;
        } else {
            node->subject = left;
            left = node;
        }
    }
    return left;
}

/* Parses an expression, but stops before an `if`. */
static struct ast_node *parse_or(struct jinja_parser *parser)
{
    return parse_binary(parser, LOWEST_PRECEDENCE);
}

static struct ast_node *parse_expression(struct jinja_parser *parser)
{
    vm_enter(parser->vm);
    struct ast_node *node = parse_or(parser);
    while (accept(parser, "if")) {
        struct ast_node *chosen = node;
        node = new_node(parser, NODE_CONDITIONAL, parse_or(parser));
        node->body = chosen;
        node->otherwise =
            accept(parser, "else") ? parse_expression(parser) : constant_node(parser, UNDEFINED);
    }
    return node;
}

/* ---- Statements ---- */

static void close_tag(struct jinja_parser *parser)
{
    if (parser->current.type != LEXEME_CLOSE)
        reject(parser, "the end of the tag");
    advance(parser);
}

/* Closes the current tag and parses the block's body, up to the name in its `else`, `elif` or end tag. */
static struct ast_node *parse_body(struct jinja_parser *parser, bool in_loop)
{
    bool outer = parser->in_loop;
    parser->in_loop = in_loop;
    accept(parser, ":");
    close_tag(parser);
    struct ast_node *body = parse_statements(parser);
    parser->in_loop = outer;
    return body;
}

static struct ast_node *parse_target(struct jinja_parser *parser)
{
    if (accept(parser, "(")) {
        vm_enter(parser->vm);
        struct ast_node *tuple = parse_tuple(parser, parse_target);
        expect(parser, ")");
        return tuple;
    }
    struct ast_node *variable = parse_named(parser, NODE_NAME, NULL);
    return accept(parser, ".") ? parse_named(parser, NODE_ATTRIBUTE, variable) : variable;
}

static void parse_if(struct jinja_parser *parser, struct ast_node *node)
{
    for (;; node = node->otherwise) {
        node->condition = parse_tuple(parser, parse_or);
        node->body = parse_body(parser, parser->in_loop);
        if (!accept(parser, "elif"))
            break;
        node->otherwise = new_node(parser, NODE_IF, NULL);
    }
    if (accept(parser, "else"))
        node->otherwise = parse_body(parser, parser->in_loop);
    expect(parser, "endif");
}

static void parse_for(struct jinja_parser *parser, struct ast_node *node)
{
    node->target = parse_tuple(parser, parse_target);
    expect(parser, "in");
    node->subject = parse_tuple(parser, parse_or);
    if (accept(parser, "if"))
        node->condition = parse_expression(parser);
    node->recursive = accept(parser, "recursive");
    node->body = parse_body(parser, true);
    if (accept(parser, "else"))
        node->otherwise = parse_body(parser, parser->in_loop && !node->recursive);
    expect(parser, "endfor");
}

static void parse_capture(struct jinja_parser *parser, struct ast_node *node, struct ast_node **filters,
                          const char *end)
{
    node->type = NODE_CAPTURE;
    while (accept(parser, "|"))
        filters = node_link(filters, parse_filter(parser, NULL));
    node->body = parse_body(parser, parser->in_loop);
    expect(parser, end);
}

static void parse_set(struct jinja_parser *parser, struct ast_node *node)
{
    node->target = parse_tuple(parser, parse_target);
    if (accept(parser, "="))
        node->subject = parse_tuple(parser, parse_expression);
    else
        parse_capture(parser, node, &node->operands, "endset");
}

static void parse_filter_block(struct jinja_parser *parser, struct ast_node *node)
{
    parse_capture(parser, node, node_link(&node->operands, parse_filter(parser, NULL)), "endfilter");
}

static void parse_with(struct jinja_parser *parser, struct ast_node *node)
{
    for (struct ast_node **tail = &node->operands; parser->current.type != LEXEME_CLOSE;) {
        if (node->operands)
            expect(parser, ",");
        struct ast_node *set = new_node(parser, NODE_SET, NULL);
        set->target = parse_tuple(parser, parse_target);
        expect(parser, "=");
        set->subject = parse_expression(parser);
        tail = node_link(tail, set);
    }
    node->body = parse_body(parser, parser->in_loop);
    expect(parser, "endwith");
}

/* transformers uses this tag to mark the assistant's text for training. Here it only opens a scope. */
static void parse_generation(struct jinja_parser *parser, struct ast_node *node)
{
    node->body = parse_body(parser, false);
    expect(parser, "endgeneration");
}

/* Starts after the parenthesis. */
static void parse_parameters(struct jinja_parser *parser, struct ast_node *node)
{
    bool defaults = false;
    for (struct ast_node **tail = &node->operands; has_more(parser, !node->operands, ")");) {
        struct ast_node *parameter = parse_named(parser, NODE_KEYWORD, NULL);
        if (accept(parser, "="))
            parameter->subject = parse_expression(parser);
        else if (defaults)
            vm_fail(parser->vm, "a parameter without a default follows one with a default");
        defaults = parameter->subject != NULL;
        tail = node_link(tail, parameter);
    }
}

static void parse_macro_body(struct jinja_parser *parser, struct ast_node *node, const char *end)
{
    unsigned outer = parser->specials;
    parser->specials = 0;
    node->body = parse_body(parser, false);
    node->specials = parser->specials;
    parser->specials |= outer;
    expect(parser, end);
}

static void parse_macro(struct jinja_parser *parser, struct ast_node *node)
{
    node->name = parse_name(parser);
    expect(parser, "(");
    parse_parameters(parser, node);
    parse_macro_body(parser, node, "endmacro");
}

static void parse_call_block(struct jinja_parser *parser, struct ast_node *node)
{
    node->name = str_new(parser->vm, special_names[SPECIAL_CALLER]);
    if (accept(parser, "("))
        parse_parameters(parser, node);
    node->subject = parse_expression(parser);
    if (node->subject->type != NODE_CALL)
        vm_fail(parser->vm, "'call' needs a call");
    parse_macro_body(parser, node, "endcall");
}

static void parse_print(struct jinja_parser *parser, struct ast_node *node)
{
    node->subject = parse_expression(parser);
}

static void parse_jump(struct jinja_parser *parser, struct ast_node *node)
{
    if (!parser->in_loop)
        vm_fail(parser->vm, "'%s' is outside a loop", node->type == NODE_BREAK ? "break" : "continue");
}

static struct ast_node *parse_tag(struct jinja_parser *parser)
{
    static const struct {
        const char *name;
        enum ast_type type;
        void (*parse)(struct jinja_parser *parser, struct ast_node *node);
    } tags[] = {
        {"if", NODE_IF, parse_if},
        {"for", NODE_FOR, parse_for},
        {"set", NODE_SET, parse_set},
        {"macro", NODE_MACRO, parse_macro},
        {"call", NODE_CALL_BLOCK, parse_call_block},
        {"filter", NODE_CAPTURE, parse_filter_block},
        {"with", NODE_WITH, parse_with},
        {"generation", NODE_WITH, parse_generation},
        {"print", NODE_PRINT, parse_print},
        {"break", NODE_BREAK, parse_jump},
        {"continue", NODE_CONTINUE, parse_jump},
    };
    value name = parse_name(parser);
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (str_is(name, tags[i].name)) {
            struct ast_node *node = new_node(parser, tags[i].type, NULL);
            tags[i].parse(parser, node);
            return node;
        }
    }
    vm_fail(parser->vm, "the tag '%.*s' is not supported", STR_SHOWN(name));
}

static bool is_at_block_end(const struct jinja_parser *parser)
{
    return is_at(parser, "elif") || is_at(parser, "else") ||
           (parser->current.type == LEXEME_NAME && str_has_at(parser->current.spelling, 0, "end"));
}

/* Returns NULL at the end of the template or of a block. */
static struct ast_node *parse_statement(struct jinja_parser *parser)
{
    if (parser->current.type == LEXEME_END)
        return NULL;
    struct lexeme first = advance(parser);
    if (first.type == LEXEME_STATEMENT && is_at_block_end(parser))
        return NULL;
    struct ast_node *node =
        first.type == LEXEME_STATEMENT ? parse_tag(parser) : new_node(parser, NODE_PRINT, NULL);
    node->line = first.line;
    if (first.type == LEXEME_DATA) {
        node->subject = constant_node(parser, first.constant);
        return node;
    }
    if (first.type == LEXEME_PRINT)
        node->subject = parse_tuple(parser, parse_expression);
    close_tag(parser);
    return node;
}

static struct ast_node *parse_statements(struct jinja_parser *parser)
{
    vm_enter(parser->vm);
    struct ast_node *first = parse_statement(parser);
    for (struct ast_node *node = first; node; node = node->next)
        node->next = parse_statement(parser);
    return first;
}

const struct ast_node *parse_template(struct vm *vm, const char *source, size_t length)
{
    struct jinja_parser parser = {.vm = vm, .lexer = lexer_start(vm, source, length)};
    advance(&parser);
    const struct ast_node *first = parse_statements(&parser);
    if (parser.current.type != LEXEME_END)
        vm_fail(vm, "'%.*s' is outside its block", STR_SHOWN(parser.current.spelling));
    return first;
}
