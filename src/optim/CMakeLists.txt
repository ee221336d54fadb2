bevatron_layer(optim USES comm params)
