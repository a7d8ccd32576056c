#include "text/jinja/syntax.h"

const char *const special_names[SPECIAL_COUNT] = {"caller", "varargs", "kwargs"};

struct node *parse_node(struct parser *parser, enum node_type type)
{
    struct node *node = (struct node *)vm_allocate(parser->vm, sizeof *node, false)->data;
    node->type = type;
    node->line = parser->current.line;
    return node;
}

struct node **node_link(struct node **tail, struct node *node)
{
    *tail = node;
    return &node->next;
}

static struct node *wrap(struct parser *parser, enum node_type type, struct node *subject)
{
    struct node *node = parse_node(parser, type);
    node->subject = subject;
    return node;
}

static struct node *constant(struct parser *parser, value v)
{
    struct node *node = parse_node(parser, NODE_CONSTANT);
    node->constant = v;
    return node;
}

struct lexeme parse_advance(struct parser *parser)
{
    struct lexeme passed = parser->current;
    parser->current = lexer_next(&parser->lexer);
    return passed;
}

static bool spells(struct lexeme lexeme, const char *text)
{
    return (lexeme.type == LEXEME_NAME || lexeme.type == LEXEME_SYMBOL) && str_is(lexeme.spelling, text);
}

bool parse_is_at(const struct parser *parser, const char *text)
{
    return spells(parser->current, text);
}

static bool is_followed_by(const struct parser *parser, const char *text)
{
    struct lexer ahead = parser->lexer;
    return spells(lexer_next(&ahead), text);
}

bool parse_accept(struct parser *parser, const char *text)
{
    if (!parse_is_at(parser, text))
        return false;
    parse_advance(parser);
    return true;
}

void parse_reject(struct parser *parser, const char *wanted)
{
    if (parser->current.type == LEXEME_END)
        vm_fail(parser->vm, "expected %s, but the template ends", wanted);
    vm_fail(parser->vm, "expected %s, not '%.*s'", wanted, STR_SHOWN(parser->current.spelling));
}

void parse_expect(struct parser *parser, const char *text)
{
    if (parse_accept(parser, text))
        return;
    value quoted = EMPTY_STRING;
    str_printf(parser->vm, &quoted, false, "'%s'%c", text, '\0');
    parse_reject(parser, str_bytes(quoted));
}

value parse_name(struct parser *parser)
{
    if (parser->current.type != LEXEME_NAME)
        parse_reject(parser, "a name");
    return parse_advance(parser).spelling;
}

bool parse_more(struct parser *parser, bool first, const char *closer)
{
    if (first || parse_accept(parser, ","))
        return !parse_accept(parser, closer);
    parse_expect(parser, closer);
    return false;
}

struct node *parse_tuple(struct parser *parser, parse_rule *item)
{
    struct node *first = item(parser);
    if (!parse_is_at(parser, ","))
        return first;
    struct node *tuple = parse_node(parser, NODE_TUPLE), **tail = node_link(&tuple->operands, first);
    while (parse_accept(parser, ",") && parser->current.type != LEXEME_CLOSE && !parse_is_at(parser, ")"))
        tail = node_link(tail, item(parser));
    return tuple;
}

static struct node *parse_word(struct parser *parser)
{
    if (parse_accept(parser, "true") || parse_accept(parser, "True"))
        return constant(parser, boolean_value(true));
    if (parse_accept(parser, "false") || parse_accept(parser, "False"))
        return constant(parser, boolean_value(false));
    if (parse_accept(parser, "none") || parse_accept(parser, "None"))
        return constant(parser, NONE);
    struct node *node = parse_node(parser, NODE_NAME);
    node->name = parse_name(parser);
    for (unsigned i = 0; i < SPECIAL_COUNT; i++)
        parser->specials |= (unsigned)str_is(node->name, special_names[i]) << i;
    return node;
}

static struct node *parse_constant(struct parser *parser)
{
    struct node *node = parse_node(parser, NODE_CONSTANT);
    node->constant = parse_advance(parser).constant;
    while (node->constant.kind == KIND_STRING && parser->current.constant.kind == KIND_STRING)
        str_append(parser->vm, &node->constant, parse_advance(parser).constant);
    return node;
}

static struct node *parse_collection(struct parser *parser, enum node_type type, const char *closer)
{
    struct node *node = parse_node(parser, type), **tail = &node->operands;
    for (bool first = true; parse_more(parser, first, closer); first = false) {
        tail = node_link(tail, parse_expression(parser));
        if (type == NODE_DICT) {
            parse_expect(parser, ":");
            tail = node_link(tail, parse_expression(parser));
        }
    }
    return node;
}

static struct node *parse_primary(struct parser *parser)
{
    if (parser->current.type == LEXEME_NAME)
        return parse_word(parser);
    if (parser->current.type == LEXEME_CONSTANT)
        return parse_constant(parser);
    if (parse_accept(parser, "["))
        return parse_collection(parser, NODE_LIST, "]");
    if (parse_accept(parser, "{"))
        return parse_collection(parser, NODE_DICT, "}");
    if (!parse_accept(parser, "("))
        parse_reject(parser, "an expression");
    struct node *node =
        parse_is_at(parser, ")") ? parse_node(parser, NODE_TUPLE) : parse_tuple(parser, parse_expression);
    parse_expect(parser, ")");
    return node;
}

static struct node *parse_argument(struct parser *parser)
{
    struct node *node;
    if (parse_accept(parser, "*")) {
        node = parse_node(parser, NODE_SPREAD);
    } else if (parse_accept(parser, "**")) {
        node = parse_node(parser, NODE_SPREAD_KEYWORDS);
    } else if (parser->current.type == LEXEME_NAME && is_followed_by(parser, "=")) {
        node = parse_node(parser, NODE_KEYWORD);
        node->name = parse_name(parser);
        parse_advance(parser);
    } else {
        return parse_expression(parser);
    }
    node->subject = parse_expression(parser);
    return node;
}

/* Starts after the parenthesis. */
static struct node *parse_arguments(struct parser *parser, struct node *call)
{
    bool positional = true;
    for (struct node **tail = &call->operands; parse_more(parser, !call->operands, ")");) {
        struct node *argument = parse_argument(parser);
        if (argument->type < NODE_KEYWORD && !positional)
            vm_fail(parser->vm, "a positional argument follows a keyword argument");
        positional = argument->type < NODE_KEYWORD;
        tail = node_link(tail, argument);
    }
    return call;
}

static struct node *parse_bound(struct parser *parser)
{
    bool absent = parse_is_at(parser, ":") || parse_is_at(parser, "]");
    return absent ? constant(parser, NONE) : parse_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *subject)
{
    struct node *node = wrap(parser, NODE_ITEM, subject);
    struct node **tail = node_link(&node->operands, parse_tuple(parser, parse_bound));
    if (parse_accept(parser, ":")) {
        node->type = NODE_SLICE;
        tail = node_link(tail, parse_bound(parser));
        node_link(tail, parse_accept(parser, ":") ? parse_bound(parser) : constant(parser, NONE));
    }
    parse_expect(parser, "]");
    return node;
}

static struct node *parse_dot(struct parser *parser, struct node *subject)
{
    bool index = parser->current.constant.kind == KIND_INTEGER;
    struct node *node = wrap(parser, index ? NODE_ITEM : NODE_ATTRIBUTE, subject);
    if (index)
        node->operands = parse_constant(parser);
    else
        node->name = parse_name(parser);
    return node;
}

static struct node *parse_postfix(struct parser *parser, struct node *node)
{
    for (;;) {
        if (parse_accept(parser, "."))
            node = parse_dot(parser, node);
        else if (parse_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (parse_accept(parser, "("))
            node = parse_arguments(parser, wrap(parser, NODE_CALL, node));
        else
            return node;
    }
}

struct node *parse_filter(struct parser *parser)
{
    struct node *node = parse_node(parser, NODE_FILTER);
    node->name = parse_name(parser);
    node->builtin = builtin_filter(node->name);
    return parse_accept(parser, "(") ? parse_arguments(parser, node) : node;
}

/* A test may take one argument without parentheses, as in `n is divisibleby 3`. */
static bool is_at_bare_argument(const struct parser *parser)
{
    if (parser->current.type == LEXEME_NAME)
        return !parse_is_at(parser, "else") && !parse_is_at(parser, "or") && !parse_is_at(parser, "and");
    return parser->current.type == LEXEME_CONSTANT || parse_is_at(parser, "[") || parse_is_at(parser, "{");
}

static struct node *parse_test(struct parser *parser, struct node *subject)
{
    bool negated = parse_accept(parser, "not");
    struct node *node = wrap(parser, NODE_TEST, subject);
    node->name = parse_name(parser);
    node->builtin = builtin_test(node->name);
    if (parse_accept(parser, "("))
        parse_arguments(parser, node);
    else if (is_at_bare_argument(parser))
        node->operands = parse_postfix(parser, parse_primary(parser));
    return negated ? wrap(parser, NODE_NOT, node) : node;
}

static struct node *parse_signed(struct parser *parser)
{
    vm_enter(parser->vm);
    int sign = parse_accept(parser, "-") ? -1 : parse_accept(parser, "+");
    if (!sign)
        return parse_postfix(parser, parse_primary(parser));
    struct node *node = wrap(parser, NODE_SIGN, parse_signed(parser));
    node->constant = integer_value(sign);
    return node;
}

static struct node *parse_filtered(struct parser *parser)
{
    for (struct node *node = parse_signed(parser);;) {
        if (parse_accept(parser, "|")) {
            struct node *filter = parse_filter(parser);
            filter->subject = node;
            node = filter;
        } else if (parse_accept(parser, "is")) {
            node = parse_test(parser, node);
        } else if (parse_accept(parser, "(")) {
            node = parse_arguments(parser, wrap(parser, NODE_CALL, node));
        } else {
            return node;
        }
    }
}

/* Takes an operator in the given range and returns its node, or NULL. */
static struct node *parse_operator(struct parser *parser, enum operation first, enum operation last)
{
    for (enum operation operation = first; operation <= last; operation++) {
        if (operation == OP_NOT_IN && parse_is_at(parser, "not") && is_followed_by(parser, "in"))
            parse_advance(parser);
        else if (!parse_is_at(parser, operator_symbols[operation]))
            continue;
        struct node *node = parse_node(parser, NODE_BINARY);
        node->operation = operation;
        parse_advance(parser);
        return node;
    }
    return NULL;
}

static struct node *parse_arithmetic(struct parser *parser, size_t level)
{
    /* Loosest first. All group to the left, even powers. */
    static const enum operation levels[][2] = {{OP_ADD, OP_SUBTRACT},
                                               {OP_CONCATENATE, OP_CONCATENATE},
                                               {OP_MULTIPLY, OP_MODULO},
                                               {OP_POWER, OP_POWER}};
    if (level == COUNT_OF(levels))
        return parse_filtered(parser);
    struct node *left = parse_arithmetic(parser, level + 1);
    for (struct node *node; (node = parse_operator(parser, levels[level][0], levels[level][1]));
         left = node) {
        node->subject = left;
        node->operands = parse_arithmetic(parser, level + 1);
    }
    return left;
}

static struct node *parse_comparison(struct parser *parser)
{
    struct node *first = parse_arithmetic(parser, 0), *links = NULL, **tail = &links;
    for (struct node *link; (link = parse_operator(parser, OP_EQUAL, OP_NOT_IN));) {
        link->operands = parse_arithmetic(parser, 0);
        tail = node_link(tail, link);
    }
    if (!links)
        return first;
    if (!links->next) {
        links->subject = first;
        return links;
    }
    struct node *chain = wrap(parser, NODE_CHAIN, first);
    chain->operands = links;
    return chain;
}

static struct node *parse_not(struct parser *parser)
{
    vm_enter(parser->vm);
    return parse_accept(parser, "not") ? wrap(parser, NODE_NOT, parse_not(parser)) : parse_comparison(parser);
}

static struct node *parse_logic(struct parser *parser, const char *word, enum node_type type,
                                parse_rule *operand)
{
    struct node *node = operand(parser);
    while (parse_accept(parser, word)) {
        node = wrap(parser, type, node);
        node->operands = operand(parser);
    }
    return node;
}

static struct node *parse_and(struct parser *parser)
{
    return parse_logic(parser, "and", NODE_AND, parse_not);
}

struct node *parse_or(struct parser *parser)
{
    return parse_logic(parser, "or", NODE_OR, parse_and);
}

struct node *parse_expression(struct parser *parser)
{
    vm_enter(parser->vm);
    struct node *node = parse_or(parser);
    while (parse_accept(parser, "if")) {
        node = wrap(parser, NODE_CHOICE, node);
        node->condition = parse_or(parser);
        node->operands =
            parse_accept(parser, "else") ? parse_expression(parser) : constant(parser, UNDEFINED);
    }
    return node;
}
