#include "cli/args/suggestion.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { LONGEST = 40, SHORTEST_PART = 3 };

struct spelling {
    char text[LONGEST + 1];
    size_t length;
};

/* Leading dashes, letter case and underscores are no difference at all. */
static struct spelling spell(const char *word, size_t length)
{
    struct spelling out = {0};
    for (size_t i = strspn(word, "-"); i < length && out.length < LONGEST; i++)
        out.text[out.length++] = word[i] == '_' ? '-' : (char)tolower((unsigned char)word[i]);
    return out;
}

static size_t lesser(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Letters added, dropped, changed, or swapped with a neighbour. */
static size_t edits(const struct spelling *a, const struct spelling *b)
{
    size_t cost[LONGEST + 1][LONGEST + 1];
    for (size_t i = 0; i <= a->length; i++)
        for (size_t j = 0; j <= b->length; j++) {
            if (!i || !j) {
                cost[i][j] = i + j;
                continue;
            }
            cost[i][j] = lesser(lesser(cost[i - 1][j], cost[i][j - 1]) + 1,
                                cost[i - 1][j - 1] + (a->text[i - 1] != b->text[j - 1]));
            if (i > 1 && j > 1 && a->text[i - 1] == b->text[j - 2] && a->text[i - 2] == b->text[j - 1])
                cost[i][j] = lesser(cost[i][j], cost[i - 2][j - 2] + 1);
        }
    return cost[a->length][b->length];
}

void suggestion_consider(struct suggestion *suggestion, const char *name)
{
    if (!name)
        return;
    struct spelling typed = spell(suggestion->word, suggestion->length), meant = spell(name, strlen(name));
    size_t cost = edits(&typed, &meant);
    bool slipped = cost <= lesser(typed.length / 3, 2);
    bool shortened = typed.length >= SHORTEST_PART && strstr(meant.text, typed.text);
    if ((slipped || shortened) && (!suggestion->best || cost < suggestion->cost)) {
        suggestion->best = name;
        suggestion->cost = cost;
    }
}

struct suggestion_text suggestion_text(const struct suggestion *suggestion)
{
    struct suggestion_text out = {""};
    if (suggestion->best)
        snprintf(out.text, sizeof out.text, "did you mean '%s'? If not, ", suggestion->best);
    return out;
}
