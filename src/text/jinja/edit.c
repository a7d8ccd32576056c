#include "text/jinja/edit.h"

#include <string.h>
#include <utf8proc.h>

static bool in_categories(int32_t c, utf8proc_category_t first, utf8proc_category_t last)
{
    utf8proc_category_t category = utf8proc_category(c);
    return category >= first && category <= last;
}

bool char_is_space(int32_t c)
{
    if (c < 0x80)
        return (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= ' ');
    return c == 0x85 || in_categories(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool char_is_letter(int32_t c)
{
    return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool char_is_digit(int32_t c)
{
    return utf8proc_category(c) == UTF8PROC_CATEGORY_ND;
}

bool char_is_alphanumeric(int32_t c)
{
    return char_is_letter(c) || in_categories(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool char_is_lower(int32_t c)
{
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LL;
}

bool char_is_upper(int32_t c)
{
    return utf8proc_category(c) == UTF8PROC_CATEGORY_LU;
}

bool char_is_printable(int32_t c)
{
    return c == ' ' || in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

static bool is_cased(int32_t c)
{
    return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

/* The length of the run at one end whose characters are in the set, or are not. No set is white space. */
static size_t run_length(struct vm *vm, value s, value set, bool inside, enum side side)
{
    size_t length = 0;
    while (length < s.count) {
        size_t before = side == SIDE_LEFT ? length : s.count - length, after = before;
        int32_t c = side == SIDE_LEFT ? str_next(s, &after) : str_previous(s, &before);
        vm_spend(vm, 1);
        if (inside != (is_given(set) ? value_contains(vm, set, cut(s, before, after)) : char_is_space(c)))
            break;
        length += after - before;
    }
    return length;
}

/* Takes `length` bytes off one end of *s and returns them. */
static value take(value *s, size_t length, enum side side)
{
    size_t border = side == SIDE_LEFT ? length : s->count - length;
    value left = cut(*s, 0, border), right = cut(*s, border, s->count);
    *s = side == SIDE_LEFT ? right : left;
    return side == SIDE_LEFT ? left : right;
}

value edit_strip(struct vm *vm, value s, value characters, enum side side)
{
    if (is_given(characters))
        need_string(vm, characters);
    if (side & SIDE_LEFT)
        take(&s, run_length(vm, s, characters, true, SIDE_LEFT), SIDE_LEFT);
    if (side & SIDE_RIGHT)
        take(&s, run_length(vm, s, characters, true, SIDE_RIGHT), SIDE_RIGHT);
    return s;
}

static value split_words(struct vm *vm, value s, uint64_t limit, enum side from)
{
    value parts = EMPTY_LIST;
    while ((s = edit_strip(vm, s, NONE, from)).count) {
        size_t length = parts.count < limit ? run_length(vm, s, NONE, false, from) : s.count;
        list_push(vm, &parts, take(&s, length, from));
    }
    return parts;
}

static value split_at(struct vm *vm, value s, value separator, uint64_t limit, enum side from)
{
    if (!separator.count)
        vm_fail(vm, "the separator is empty");
    value parts = EMPTY_LIST;
    while (parts.count < limit) {
        size_t at = from == SIDE_LEFT ? str_find(vm, s, separator, 0) : str_find_last(vm, s, separator);
        if (at == NOT_FOUND)
            break;
        list_push(vm, &parts, take(&s, from == SIDE_LEFT ? at : s.count - at - separator.count, from));
        take(&s, separator.count, from);
    }
    list_push(vm, &parts, s);
    return parts;
}

value edit_split(struct vm *vm, value s, value separator, int64_t limit, enum side from)
{
    value parts = is_given(separator) ? split_at(vm, s, need_string(vm, separator), (uint64_t)limit, from)
                                      : split_words(vm, s, (uint64_t)limit, from);
    for (size_t i = 0; from == SIDE_RIGHT && i < parts.count / 2; i++) {
        value *items = items_of(parts), first = items[i];
        items[i] = items[parts.count - 1 - i];
        items[parts.count - 1 - i] = first;
    }
    return parts;
}

static bool ends_line(int32_t c)
{
    return (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

value edit_lines(struct vm *vm, value s, bool keep_ends)
{
    vm_spend(vm, s.count / 4);
    value lines = EMPTY_LIST;
    size_t start = 0;
    for (size_t at = 0; at < s.count;) {
        size_t end = at;
        int32_t c = str_next(s, &at);
        if (!ends_line(c))
            continue;
        at += c == '\r' && str_at(s, at) == '\n';
        list_push(vm, &lines, cut(s, start, keep_ends ? at : end));
        start = at;
    }
    if (start < s.count)
        list_push(vm, &lines, cut(s, start, s.count));
    return lines;
}

value edit_replace(struct vm *vm, value s, value old, value new, int64_t limit)
{
    value out = str_with_safety(EMPTY_STRING, s.safe);
    size_t copied = 0, at = 0;
    for (uint64_t done = 0; done < (uint64_t)limit && (at = str_find(vm, s, old, at)) != NOT_FOUND; done++) {
        str_append(vm, &out, cut(s, copied, at));
        str_append(vm, &out, new);
        copied = at += old.count;
        if (at == s.count)
            break;
        if (!old.count)
            str_next(s, &at);
    }
    str_append(vm, &out, cut(s, copied, s.count));
    return out;
}

value edit_pad(struct vm *vm, value s, int64_t width, value fill, enum side side)
{
    int64_t missing = MAX(width, 0) - (int64_t)str_length(vm, s);
    if (missing <= 0)
        return s;
    int64_t left = side == SIDE_BOTH ? missing / 2 + (missing & width & 1) : side == SIDE_LEFT ? missing : 0;
    value out = str_with_safety(EMPTY_STRING, s.safe);
    str_repeat(vm, &out, fill, left);
    str_append(vm, &out, s);
    str_repeat(vm, &out, fill, missing - left);
    return out;
}

static void put_lower(struct vm *vm, value *out, int32_t c, bool ends_word, bool literal)
{
    enum { DOTTED_I = 0x130, DOT_ABOVE = 0x307, SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };
    str_put_char(vm, out, c == SIGMA && ends_word ? FINAL_SIGMA : utf8proc_tolower(c), literal);
    if (c == DOTTED_I)
        str_put_char(vm, out, DOT_ABOVE, literal);
}

/* The letters that become several in upper case, as the German sharp s does, also fold to several. */
static void put_upper(struct vm *vm, value *out, int32_t c, bool title, bool literal)
{
    int32_t folded[4];
    ptrdiff_t count = 0;
    if (char_is_lower(c))
        count = utf8proc_decompose_char(c, folded, COUNT_OF(folded), UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || count > (ptrdiff_t)COUNT_OF(folded)) {
        folded[0] = c;
        count = 1;
    }
    str_put_char(vm, out, title ? utf8proc_totitle(folded[0]) : utf8proc_toupper(folded[0]), literal);
    for (ptrdiff_t i = 1; i < count; i++)
        str_put_char(vm, out, title ? folded[i] : utf8proc_toupper(folded[i]), literal);
}

static bool wants_upper(enum letter_case wanted, int32_t before, int32_t c, bool first)
{
    switch (wanted) {
    case CASE_LOWER: return false;
    case CASE_UPPER: return true;
    case CASE_SWAP: return char_is_lower(c);
    case CASE_CAPITAL: return first;
    case CASE_TITLE: return !is_cased(before);
    default: return char_is_space(before) || (before && before < 0x80 && strchr("-({[<", before));
    }
}

value edit_case(struct vm *vm, value s, enum letter_case wanted)
{
    value out = str_with_safety(EMPTY_STRING, s.safe);
    int32_t before = ' ';
    for (size_t at = 0; at < s.count;) {
        bool first = at == 0, literal = str_is_literal(s, at);
        int32_t c = str_next(s, &at);
        size_t ahead = at;
        vm_spend(vm, 2);
        if (wants_upper(wanted, before, c, first))
            put_upper(vm, &out, c, wanted == CASE_CAPITAL || wanted == CASE_TITLE, literal);
        else
            put_lower(vm, &out, c, is_cased(before) && (at == s.count || !is_cased(str_next(s, &ahead))),
                      literal);
        before = c;
    }
    return out;
}

value edit_escape(struct vm *vm, value s)
{
    static const char *const entities[256] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['\''] = "&#39;", ['"'] = "&#34;"};
    if (s.safe)
        return s;
    value out = str_with_safety(EMPTY_STRING, true);
    for (size_t at = 0; at < s.count; at++) {
        const char *entity = entities[(uint8_t)str_at(s, at)];
        if (entity)
            str_write(vm, &out, entity, strlen(entity), str_is_literal(s, at));
        else
            str_append(vm, &out, cut(s, at, at + 1));
    }
    return out;
}
