/* SPDX-License-Identifier: BSD-2-Clause */
/* UCX: UCP tagged sends and receives on a single-threaded worker. UCX_TLS picks the transport. */
#include "harness.h"

#include <string.h>
#include <ucp/api/ucp.h>

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;

static void must(ucs_status_t status, const char *what)
{
    if (status != UCS_OK)
        die("%s: %s", what, ucs_status_string(status));
}

const char *backend_version(void)
{
    return ucp_get_version_string();
}

void backend_open(const struct harness_options *options)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    const ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                               .thread_mode = UCS_THREAD_MODE_SINGLE};
    static char ours[8192];
    static char theirs[sizeof(ours)];
    const ucp_ep_params_t endpoint_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                             .address = (ucp_address_t *)theirs};
    ucp_address_t *address;
    size_t len;

    (void)options;
    must(ucp_init(&params, NULL, &context), "ucp_init");
    must(ucp_worker_create(context, &worker_params, &worker), "ucp_worker_create");
    must(ucp_worker_get_address(worker, &address, &len), "ucp_worker_get_address");
    if (len > sizeof(ours))
        die("the worker's address has %zu bytes", len);
    memcpy(ours, address, len);
    ucp_worker_release_address(worker, address);
    pair_exchange(ours, theirs, sizeof(ours));
    must(ucp_ep_create(worker, &endpoint_params, &endpoint), "ucp_ep_create");
}

void backend_close(void)
{
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}

static void on_sent(void *request, ucs_status_t status, void *unused)
{
    (void)unused;
    must(status, "a send failed");
    harness_sent++;
    ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    (void)info, (void)unused;
    must(status, "a receive failed");
    harness_received++;
    ucp_request_free(request);
}

/* A call returns NULL if it has completed at once. */
static bool count_if_done(ucs_status_ptr_t request, uint64_t *counter)
{
    if (UCS_PTR_IS_ERR(request))
        must(UCS_PTR_STATUS(request), "cannot post");
    *counter += request == NULL;
    return true;
}

bool backend_send(void *buf, size_t len)
{
    static const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = on_sent};

    return count_if_done(ucp_tag_send_nbx(endpoint, buf, len, HARNESS_TAG, &param), &harness_sent);
}

bool backend_recv(void *buf, size_t len)
{
    static const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = on_received};

    return count_if_done(ucp_tag_recv_nbx(worker, buf, len, HARNESS_TAG, UINT64_MAX, &param), &harness_received);
}

void backend_progress(void)
{
    ucp_worker_progress(worker);
}
