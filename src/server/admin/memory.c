#include "server/admin/memory.h"

#include "base/os/os.h"
#include "server/worker.h"

enum {
    PROGRAM_BYTES = 24 * MIB,  /* what the program and its libraries hold with no model */
    DOWNLOAD_BYTES = 16 * MIB, /* pages on their way to the disk, TLS, and buffers */
};

bool loan_open(struct worker *host, struct http_error *fault)
{
    pthread_mutex_lock(&host->lock);
    while (host->loan.out)
        pthread_cond_wait(&host->changed, &host->lock);
    const char *obstacle = host->draining ? SHUTTING_DOWN : host->change ? STILL_LOADING : NULL;
    host->loan.out = !obstacle;
    host->users += !obstacle;
    pthread_mutex_unlock(&host->lock);
    return !obstacle || REFUSE(fault, HTTP_UNAVAILABLE, "%s", obstacle);
}

uint64_t loan_set(struct worker *host, uint64_t bytes)
{
    struct loan *loan = &host->loan;
    pthread_mutex_lock(&host->lock);
    loan->wanted = bytes;
    loan->due = true;
    pthread_cond_broadcast(&host->changed);
    while (loan->due)
        pthread_cond_wait(&host->changed, &host->lock);
    uint64_t lent = saturating_sub(loan->lent, loan->download);
    pthread_mutex_unlock(&host->lock);
    return lent;
}

void loan_close(struct worker *host)
{
    os_trim_heap();
    loan_set(host, 0);
    pthread_mutex_lock(&host->lock);
    host->loan.out = false;
    host->users--;
    pthread_cond_broadcast(&host->changed);
    pthread_mutex_unlock(&host->lock);
}

void loan_cover_download(struct worker *host, bool downloading)
{
    uint64_t bytes = downloading ? DOWNLOAD_BYTES : 0;
    if (host->loan.download == bytes)
        return;
    host->loan.download = bytes;
    host->loan.due = true;
    pthread_cond_broadcast(&host->changed);
}

/* Withholding takes from the weights alone, where a charge would throw cached prefixes out too. */
static uint64_t take(struct ledger *ledger, uint64_t wanted)
{
    uint64_t withheld = ledger->withheld;
    if (wanted > ledger_room(ledger))
        ledger_withhold(ledger, wanted - ledger_room(ledger));
    ledger_restore(ledger, ledger->withheld - withheld);
    uint64_t bytes = MIN(wanted, ledger_room(ledger));
    return ledger_charge(ledger, bytes, &(sl_error){0}) ? bytes : 0;
}

static uint64_t room_with_no_model(const struct worker *host)
{
    uint64_t budget = host->budget ? host->budget : os_available_memory() / 2;
    return saturating_sub(budget, PROGRAM_BYTES + host->connection_bytes + host->share.bytes);
}

void loan_settle(struct worker *host)
{
    struct loan *loan = &host->loan;
    const struct loaded_model *loaded = host->loaded;
    uint64_t wanted = loan->wanted + loan->download;
    if (loaded) {
        ledger_credit(&loaded->engine->ledger, loan->lent);
        /* Requests keep the other half. With none, each reply would be cut at its next page. */
        loan->lent = take(&loaded->engine->ledger, MIN(wanted, loaded->spare_bytes / 2));
    } else {
        loan->lent = MIN(wanted, room_with_no_model(host));
    }
    loan->due = false;
    pthread_cond_broadcast(&host->changed);
}
