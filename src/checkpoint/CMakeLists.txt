bevatron_layer(checkpoint USES comm data models optim)
