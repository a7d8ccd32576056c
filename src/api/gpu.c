#include "backend/gpu.h"
#include "base/error.h"

#include <string.h>

sl_gpu *sl_gpu_probe(sl_error *error)
{
    struct card *card = card_open(error);
    sl_gpu *gpu = card ? allocate(1, sizeof *gpu + strlen(card->name) + 1, error) : NULL;
    if (gpu)
        *gpu = (sl_gpu){memcpy(gpu + 1, card->name, strlen(card->name)),
                        card->memory,
                        card->available,
                        card->major,
                        card->minor,
                        card->link_rate};
    card_close(card);
    return gpu;
}
