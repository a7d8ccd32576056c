/* File names as text, and the names in a folder. */
#pragma once

#include "base/array.h"

/* A set of strings that it owns, in strcmp order. A zeroed one is empty. */
struct names ARRAY_OF(char *);

bool names_add(struct names *names, const char *name, sl_error *error);
bool names_contain(const struct names *names, const char *name);
void names_free(struct names *names);

/* "a, b, c and 4 more", short enough to leave room for the rest of a message. */
struct names_summary {
    char text[480];
};
struct names_summary names_summarize(const struct names *names);

/* Adds the entries of a folder, but not the hidden ones. */
bool path_list(const char *folder, struct names *out, sl_error *error);

/* These two return a new string for the caller to free, or NULL. The parent of a bare name is ".". */
char *path_join(const char *folder, const char *name, sl_error *error);
char *path_parent(const char *path, sl_error *error);

/* Sluice's own folder among the user's caches, which may not exist yet. The caller frees it. */
char *path_user_cache(sl_error *error);

/* Makes the folders that lead to a file. A failure shows when the file itself is made. */
void path_make_parents(const char *path, unsigned mode);

/* Makes a folder for this user alone, unless it exists. It must be on a disk, and not in memory. */
bool path_make_private_folder(const char *folder, const char *remedy, sl_error *error);

/* What follows the last slash. */
const char *path_name(const char *path);

/* In any letter case. */
bool path_ends_with(const char *path, const char *suffix);

/* Whether both lead to one file or folder. */
bool path_is_same_file(const char *path, const char *other);

/* Whether a folder has an entry of this name, even if that is a link to nothing. */
bool path_is_in(const char *folder, const char *name);

/* Whether a name from an untrusted source stays below the folder that it is joined to. */
bool path_stays_inside(const char *name, size_t length);
