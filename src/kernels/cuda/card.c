#include "kernels/card.h"

#include "base/error.h"
#include "base/os.h"
#include "kernels/cuda/driver.h"

#include <stdlib.h>

enum { TRIAL_BYTES = 4 * GRANULE, TRIALS = 3 };

/* The driver does not say what it holds for a process. It is at most what all programs hold, and at most
 * this. */
static uint64_t context_allowance(const struct driver *driver)
{
    return 96 * MIB + 2 * KIB * driver->processors * driver->processor_threads;
}

static double time_copies(struct driver *driver, buffer *to, const void *from)
{
    double best = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = os_seconds();
        driver->send(driver, to, from, TRIAL_BYTES);
        for (uint64_t mark = driver->mark(driver); !driver->passed(driver, mark);)
            ;
        double rate = TRIAL_BYTES / (os_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

/* Zero if there is no memory for a trial. */
static double measure_link(struct driver *driver)
{
    double rate = 0;
    void *from = os_map(TRIAL_BYTES);
    buffer *to = driver->reserve(driver, TRIAL_BYTES);
    if (from && to && driver->map(driver, to, TRIAL_BYTES)) {
        bool pinned = driver->pin(driver, from, TRIAL_BYTES);
        rate = time_copies(driver, to, from);
        if (pinned)
            driver->unpin(driver, from);
        driver->unmap(driver, to, TRIAL_BYTES);
    }
    if (to)
        driver->unreserve(driver, to, TRIAL_BYTES);
    if (from)
        os_unmap(from, TRIAL_BYTES);
    return rate;
}

struct card *card_open(sl_error *error)
{
    struct card *card = allocate(1, sizeof *card, error);
    struct driver *driver = card ? driver_open(error) : NULL;
    if (!driver) {
        free(card);
        return NULL;
    }
    *card = (struct card){driver,
                          driver->name,
                          driver->major,
                          driver->minor,
                          driver->processors,
                          driver->memory,
                          .link_rate = measure_link(driver)};
    uint64_t free_memory = driver->free_memory(driver);
    card->context_bytes = round_up(MIN(driver->memory - free_memory, context_allowance(driver)), MIB);
    card->available = round_down(free_memory + card->context_bytes, MIB);
    if (card->link_rate > 0 && !driver->failure)
        return card;
    error_set(error, SL_ERROR_UNSUPPORTED,
              "cannot use the %s: %s; close programs that use it, or use the CPU", driver->name,
              driver->failure ? driver->failure : "its memory is full");
    card_close(card);
    return NULL;
}

void card_close(struct card *card)
{
    if (card)
        card->driver->close(card->driver);
    free(card);
}
