#include "api/modelfile.h"

#include "api/sized.h"
#include "base/observer.h"
#include "hub/modelfile.h"

#include <string.h>

static json_object *part_of(const sl_model *model, const char *key)
{
    return json_member(json_member(model->catalog->settings, MODELFILE_KEY), key);
}

static void measure_preface(sl_model *model)
{
    json_object *system = part_of(model, "system"), *messages = part_of(model, "messages");
    model->preface_messages = (system != NULL) + json_length(messages);
    model->preface_bytes = (size_t)json_object_get_string_len(system);
    for (size_t i = 0; i < json_length(messages); i++)
        model->preface_bytes += (size_t)json_object_get_string_len(
            json_member(json_object_array_get_idx(messages, i), "content"));
}

bool modelfile_adopt(sl_model *model, const sl_observer *given, sl_error *error)
{
    const json_object *params = part_of(model, "params"), *stops = json_member(params, "stop");
    sl_observer observer = SL_OBSERVER_INIT;
    measure_preface(model);
    if (!params)
        return true;
    if (!api_adopt(&observer, given, "sl_observer", error) ||
        !(model->stops = allocate(json_length(stops), sizeof *model->stops, error)))
        return false;
    for (size_t i = 0; i < json_length(stops); i++) {
        json_object *stop = json_object_array_get_idx(stops, i);
        if (json_object_get_string_len(stop))
            model->stops[model->stop_count++] = json_object_get_string(stop);
    }
    int limit = json_object_get_int(json_member(params, "num_predict"));
    model->max_tokens = limit > 0 ? (uint32_t)limit : 0;
    if (json_object_get_int64(json_member(params, "seed")) > 0)
        observer_notice(&observer,
                        "the seed in the Modelfile of %s is not used; give a seed to repeat a reply",
                        model->name);
    return true;
}

static bool insert(struct conversation *conversation, size_t place, enum role role, json_object *text,
                   sl_error *error)
{
    struct message *added = conversation_add(conversation, role, error);
    if (!added ||
        !string_append(&added->text, json_object_get_string(text), json_object_get_string_len(text), error))
        return false;
    struct message message = *added, *at = conversation->messages.items + place;
    memmove(at + 1, at, (size_t)(added - at) * sizeof *at);
    *at = message;
    return true;
}

static enum role role_of(const json_object *message)
{
    const char *role = json_string(message, "role");
    return strcmp(role, "system") == 0 ? ROLE_SYSTEM : strcmp(role, "user") == 0 ? ROLE_USER : ROLE_ASSISTANT;
}

bool modelfile_preface(const sl_model *model, struct conversation *conversation, sl_error *error)
{
    json_object *system = part_of(model, "system"), *messages = part_of(model, "messages");
    size_t place = 0;
    while (place < conversation->messages.count && conversation->messages.items[place].role == ROLE_SYSTEM)
        place++;
    bool ok = place || !json_object_get_string_len(system) ||
              insert(conversation, place++, ROLE_SYSTEM, system, error);
    for (size_t i = 0; ok && i < json_length(messages); i++) {
        const json_object *message = json_object_array_get_idx(messages, i);
        ok = insert(conversation, place++, role_of(message), json_member(message, "content"), error);
    }
    return ok;
}
