/* "Did you mean": the name that is nearest to a mistyped word. */
#pragma once

#include <stddef.h>

/* Fill in the first two members. */
struct suggestion {
    const char *word;
    size_t length;
    const char *best; /* NULL while no name is near */
    size_t cost;
};

/* The name may be NULL. Of two that are as near, the first stays. */
void suggestion_consider(struct suggestion *suggestion, const char *name);

/* To go before a remedy: "did you mean 'NAME'? If not, ", or nothing. */
struct suggestion_text {
    char text[80];
};
struct suggestion_text suggestion_text(const struct suggestion *suggestion);
