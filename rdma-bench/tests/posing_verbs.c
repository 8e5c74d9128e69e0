/* A libibverbs whose one port is as the environment says, for states that no test rig can cause.
 * POSE is the link layer, the state and the physical state, as three of the verbs' codes. */

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#undef ibv_query_port
#undef ibv_reg_mr

struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device device = {.name = "pose0"}, *list[] = {&device, NULL};
	*count = 1;
	return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	static struct ibv_context context;
	context.device = device;
	context.async_fd = eventfd(0, 0);
	return &context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	*attributes = (struct ibv_device_attr){.phys_port_cnt = 1, .max_mr_size = UINT64_MAX};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *out)
{
	struct ibv_port_attr *port = (struct ibv_port_attr *)out;
	port->gid_tbl_len = 8;
	return sscanf(getenv("POSE"), "%hhu %u %hhu", &port->link_layer, &port->state, &port->phys_state) != 3;
}

int ibv_query_gid(struct ibv_context *context, uint8_t number, int index, union ibv_gid *gid)
{
	*gid = (union ibv_gid){0};
	return 0;
}

/* The doctor registers memory to try the locked-memory limit. */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	static struct ibv_pd domain;
	domain.context = context;
	return &domain;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access)
{
	static struct ibv_mr region;
	region = (struct ibv_mr){.context = domain->context, .pd = domain, .addr = start, .length = length};
	return &region;
}
