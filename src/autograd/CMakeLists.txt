bevatron_layer(autograd USES backend)
