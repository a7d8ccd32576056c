/* The main branch of one repository on the hub, and the downloads from it into the cache.
 *
 * A file appears in a snapshot only when it is complete and its hash is right. Until then its bytes are kept
 * under another name, so that a later run can resume. */
#pragma once

#include "hub/client.h"
#include "hub/selection.h"

struct hub_repo {
    char *name; /* org/repo */
    struct hf_environment environment;
    struct hf_cache cache;
    struct hub_client client;
    struct names files; /* the files on the hub that could be part of a model */
    struct hub_selection selection;
    struct ARRAY_OF(struct hub_file) described; /* the selection's weights, once repo_select has succeeded */
    char commit[SHA1_DIGITS + 1];               /* empty until a file has been described */
    bool moved; /* the last failure was that the branch moved, so starting over may help */
};

/* Headers have a cache of their own, because other programs would take the start of a file for all of it. */
enum repo_cache { REPO_FILES, REPO_HEADERS };

/* Fills in a zeroed `repo`, without using the network. Close it after a failure too. */
bool repo_open(struct hub_repo *repo, const char *name, enum repo_cache which, const sl_observer *observer,
               sl_error *error);
void repo_close(struct hub_repo *repo);

/* Lists the repository, selects a model, describes its weights, and switches the cache to their commit. A
 * checkpoint's companion files are downloaded, because its index names the weights. */
bool repo_select(struct hub_repo *repo, const char *quant, sl_error *error);

/* Asks the hub for a file's hash and size. */
bool repo_describe(struct hub_repo *repo, const char *name, struct hub_file *out, sl_error *error);

/* Downloads the described files that the cache lacks. It fails at once if they would not fit the disk. */
bool repo_download(struct hub_repo *repo, sl_error *error);

/* Makes the snapshot hold at least the first `end` bytes of a file, unverified. Only for REPO_HEADERS. */
bool repo_fetch_start(struct hub_repo *repo, const struct hub_file *file, uint64_t end, sl_error *error);
