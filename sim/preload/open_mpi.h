/* What Open MPI's launcher and daemons need in order to take the nodes for hosts. Other programs are left alone. */
#ifndef SIM_PRELOAD_OPEN_MPI_H
#define SIM_PRELOAD_OPEN_MPI_H

/* For any ioctl() that has succeeded. */
void sim_open_mpi_amend_ioctl(unsigned long request, void *argument);

#endif
