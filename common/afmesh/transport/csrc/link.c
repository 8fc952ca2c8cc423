// A link's end: its UCX endpoint, and the messages that cross it. A message is a bell, with its rows unless the link is
// a shortcut. The receiver checks the bell, and only then lets the rows into its slot. So no peer writes to a worker's
// memory over UCX, and one that was given up can change nothing.
#include <stdarg.h>

#include "loop.h"

enum { BELL_MESSAGE = 1 };           // ucxx listens for 0
enum { GREETING_BYTES = 512 << 10 }; // enough to set up every protocol that frames will use
#define LONGEST_SECONDS 1e6F

typedef struct {
    char *address;
    size_t bytes;
} Rows;

// The first rows of the slot that this worker sends from, or of the one that it receives into.
static Rows rows_of(const Link *link, uint32_t rows, bool sending) {
    const Setup *setup = &link->loop->setup;
    if (link->setup.shortcut) return (Rows){NULL, 0};
    if (sending == !setup->batch) return (Rows){link->setup.memory, (size_t)rows * setup->frame_row_bytes};
    size_t frame_bytes = (size_t)link->setup.capacity * setup->frame_row_bytes;
    return (Rows){link->setup.memory + frame_bytes, (size_t)rows * setup->reply_row_bytes};
}

bool link_fail(Link *link, const char *format, ...) {
    if (link->state == FAILED || link->state == UNUSED) return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(link->failure, TEXT, format, arguments);
    va_end(arguments);
    link->state = FAILED, link->loop->closing = true;
    link->loop->role->lost(link);
    eventfd_write(link->loop->setup.news_fd, 1);
    return false;
}

static bool ucx_ok(Link *link, ucs_status_t status) {
    return status == UCS_OK || link_fail(link, "UCX: %s", ucs_status_string(status));
}

void link_release(Link *link) {
    if (!--link->users && link->state == FAILED) eventfd_write(link->loop->setup.news_fd, 1);
}

static void on_done(void *request, ucs_status_t status, void *link) {
    (void)status;
    ucp_request_free(request);
    link_release(link);
}

// The link has a further user until a request ends, as UCX may read its registration even once its endpoint has closed.
static ucp_request_param_t request_for(Link *link, uint32_t fields, uint32_t flags) {
    fields |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    return (ucp_request_param_t){
        .op_attr_mask = fields, .flags = flags, .cb.send = on_done, .user_data = link, .memh = link->registration};
}

void link_send(Link *link, Bell bell) {
    Rows rows = rows_of(link, bell.rows, true);
    bell.key = link->setup.key, bell.link = link->setup.peers_number;
    link->sent = bell;
    ucp_request_param_t how = request_for(link, UCP_OP_ATTR_FIELD_MEMORY_TYPE, UCP_AM_SEND_FLAG_COPY_HEADER);
    if (rows.bytes) how.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    // The receiver pulls GPU memory. Sent with the bell, it would be staged through the host.
    if (rows.bytes && link->setup.on_gpu) {
        how.flags |= UCP_AM_SEND_FLAG_RNDV;
        how.memory_type = UCS_MEMORY_TYPE_CUDA;
    }
    void *request = ucp_am_send_nbx(link->endpoint, BELL_MESSAGE, &bell, sizeof bell, rows.address, rows.bytes, &how);
    if (UCS_PTR_IS_ERR(request)) ucx_ok(link, UCS_PTR_STATUS(request));
    if (!UCS_PTR_IS_PTR(request)) return;
    link->users++;
    link->loop->unfinished = true;
}

static void land(Link *link, ucs_status_t status) {
    Loop *loop = link->loop;
    link->landing = false;
    loop->last_active = clock_now();
    loop->unflushed |= link->setup.on_gpu && !link->setup.shortcut;
    if (ucx_ok(link, status) && link->state != FAILED) loop->role->received(link);
    link_release(link);
}

static void on_rows(void *request, ucs_status_t status, size_t length, void *link) {
    (void)length;
    ucp_request_free(request);
    land(link, status);
}

static bool is_sound(Link *link, const Bell *bell, size_t bytes, bool pulled) {
    if (link->landing) return link_fail(link, "a bell came before the rows of the one before it");
    if (bell->rows > link->setup.capacity)
        return link_fail(link, "a bell claims %u rows, and its link carries %u", bell->rows, link->setup.capacity);
    if (bytes != rows_of(link, bell->rows, false).bytes || (bytes && link->setup.on_gpu && !pulled))
        return link_fail(link, "%zu bytes came for %u rows, or into the wrong kind of memory", bytes, bell->rows);
    if (!(bell->seconds >= 0 && bell->seconds <= LONGEST_SECONDS && bell->wire >= 0 && bell->wire <= LONGEST_SECONDS))
        return link_fail(link, "a bell's times are malformed");
    if ((bell->layer == GREETING) != (link->state == OPENING))
        return link_fail(link, "a link takes one greeting, before anything else");
    return link->loop->role->expects(link, bell);
}

static ucs_status_t on_bell(void *argument, const void *header, size_t header_bytes, void *data, size_t bytes,
                            const ucp_am_recv_param_t *about) {
    Loop *loop = argument;
    Bell bell;
    if (header_bytes != sizeof bell) return UCS_OK;
    memcpy(&bell, header, sizeof bell); // the peer may be able to change the original
    if (bell.link >= (uint32_t)loop->links_used) return UCS_OK;
    Link *link = &loop->links[bell.link];
    bool pulled = about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    if (link->state == UNUSED || link->state == FAILED || bell.key != link->setup.key) return UCS_OK;
    link->awaited = false;
    if (!is_sound(link, &bell, bytes, pulled)) return UCS_OK;

    link->bell = bell, link->landing = true;
    link->users++;
    char *slot = rows_of(link, bell.rows, false).address;
    if (!pulled || !bytes) {
        if (slot && bytes) memcpy(slot, data, bytes);
        land(link, UCS_OK);
        return UCS_OK;
    }
    ucp_request_param_t how = request_for(link, UCP_OP_ATTR_FIELD_MEMH, 0);
    how.cb.recv_am = on_rows;
    loop->last_active = clock_now();
    ucs_status_ptr_t request = ucp_am_recv_data_nbx(loop->setup.worker, data, slot, bytes, &how);
    if (!UCS_PTR_IS_PTR(request)) land(link, UCS_PTR_STATUS(request));
    return UCS_INPROGRESS;
}

ucs_status_t link_listen(Loop *loop, bool listening) {
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                      .id = BELL_MESSAGE,
                                      .cb = listening ? on_bell : NULL,
                                      .arg = loop,
                                      .flags = UCP_AM_FLAG_WHOLE_MSG};
    return ucp_worker_set_am_recv_handler(loop->setup.worker, &handler);
}

static void discard(Loop *loop, ucp_ep_h endpoint) {
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t request = ucp_ep_close_nbx(endpoint, &force);
    if (UCS_PTR_IS_PTR(request)) ucp_request_free(request); // it goes on
    loop->unfinished = true;
}

static void on_endpoint_error(void *argument, ucp_ep_h endpoint, ucs_status_t status) {
    Loop *loop = argument;
    EACH_LINK (link, loop) {
        if (link->endpoint != endpoint) continue;
        link->awaited = false;
        ucx_ok(link, status);
        return;
    }
    discard(loop, endpoint); // it has outlived its link
}

// Not where a link fails, which may be inside a call of UCX's. Forcing cancels transfers without waiting for the peer.
void close_failed_endpoints(Loop *loop) {
    if (!loop->closing) return;
    loop->closing = false, loop->unfinished = true;
    EACH_LINK (link, loop) {
        if (link->state != FAILED || !link->endpoint) continue;
        ucp_request_param_t how = request_for(link, 0, UCP_EP_CLOSE_FLAG_FORCE);
        // For a request that finds no endpoint UCX makes one, and from then on pairs every link with another's socket.
        ucs_status_ptr_t request = link->awaited ? NULL : ucp_ep_close_nbx(link->endpoint, &how);
        link->endpoint = NULL;
        if (!UCS_PTR_IS_PTR(request)) link_release(link);
    }
}

static ucs_status_t register_slots(const Setup *setup, const LinkSetup *link, ucp_mem_h *registration) {
    size_t bytes = (size_t)link->capacity * (setup->frame_row_bytes + setup->reply_row_bytes);
    ucp_mem_map_params_t memory = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .address = link->memory,
                                   .length = bytes,
                                   .memory_type = link->on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
    return link->shortcut ? UCS_OK : ucp_mem_map(setup->context, &memory, registration);
}

// UCX pairs a worker's nth endpoint to a peer with the peer's nth to it, and a message to a closed one is lost.
// So a link's two ends must be the same in that order, which takes an endpoint for each that the peer has made in vain.
static void connect_link(Link *link, const ucp_address_t *address) {
    Loop *loop = link->loop;
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                          UCP_EP_PARAM_FIELD_ERR_HANDLER,
                            .address = address,
                            .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                            .err_handler = {on_endpoint_error, loop}};
    ucp_ep_h endpoint;
    for (uint32_t i = 0; i < link->setup.skipped; i++)
        if (ucp_ep_create(loop->setup.worker, &peer, &endpoint) == UCS_OK) discard(loop, endpoint);
    if (!ucx_ok(link, ucp_ep_create(loop->setup.worker, &peer, &endpoint))) return;
    link->endpoint = endpoint, link->awaited = loop->setup.batch != NULL;
    link->users++;
}

// Through the real slots, so that no frame meets a cold connection.
static void greet(Link *link, int number) {
    uint32_t rows = GREETING_BYTES / link->loop->setup.reply_row_bytes + 1, capacity = link->setup.capacity;
    link->out = true;
    link_send(link, (Bell){.step = (uint32_t)number, .layer = GREETING, .rows = rows < capacity ? rows : capacity});
}

static void forget(Link *link) {
    Loop *loop = link->loop;
    if (link->registration) ucp_mem_unmap(loop->setup.context, link->registration);
    *link = (Link){0};
    while (loop->links_used && loop->links[loop->links_used - 1].state == UNUSED) loop->links_used--;
}

// The UCX worker outlives the loop, and must not call back into it.
void close_all_links(Loop *loop) {
    link_listen(loop, false);
    EACH_LINK (link, loop) link_fail(link, "the loop has stopped");
    close_failed_endpoints(loop);
    while (ucp_worker_progress(loop->setup.worker)) continue;
    EACH_LINK (link, loop)
        if (link->state != UNUSED) forget(link);
}

int afm_open(Loop *loop, const LinkSetup *setup, const void *peer) {
    LOCKED(loop);
    int number = 0;
    while (number < MAX_LINKS && loop->links[number].state != UNUSED) number++;
    if (number == MAX_LINKS || setup->lane >= (loop->setup.batch ? MAX_LANES : loop->setup.lanes))
        return UCS_ERR_EXCEEDS_LIMIT;
    ucp_mem_h registration = NULL;
    ucs_status_t status = register_slots(&loop->setup, setup, &registration);
    if (status != UCS_OK) return status;
    Link *link = &loop->links[number];
    *link = (Link){.loop = loop, .setup = *setup, .state = OPENING, .registration = registration};
    if (number == loop->links_used) loop->links_used++;
    loop->unfinished = true;
    connect_link(link, peer);
    if (link->state == OPENING && !loop->setup.batch) greet(link, number);
    return number;
}

LinkStatus afm_link(Loop *loop, int link) {
    LOCKED(loop);
    LinkStatus status = {.state = loop->links[link].state};
    memcpy(status.failure, loop->links[link].failure, TEXT);
    return status;
}

void afm_describe(Loop *loop, int link, FILE *stream) {
    LOCKED(loop);
    if (loop->links[link].state == READY) ucp_ep_print_info(loop->links[link].endpoint, stream);
}

void afm_fail(Loop *loop, int link, const char *reason) {
    LOCKED(loop);
    link_fail(&loop->links[link], "%s", reason);
}

bool afm_close(Loop *loop, int link) {
    LOCKED(loop);
    bool unused = loop->links[link].state == FAILED && !loop->links[link].users;
    if (unused) forget(&loop->links[link]);
    return unused;
}
